//! Ending whatever epochs a program has left open, so that it can still finalize.

use super::Window;
use super::target::Gate;
use crate::Result;
use crate::sync::epochs::Access;

impl Window {
    /// Gives up this process's locks and forgets its start and its post, so that
    /// [`finalize`](crate::World::finalize) accepts the window. Only that call may follow.
    ///
    /// It waits for no post and no complete. Operations that other ranks have issued behind a start
    /// are let in, posted for or not, since their origins could not finalize otherwise.
    pub fn abandon_epochs(&self) -> Result<()> {
        (0..self.size()).for_each(|origin| self.own_control().set_posted(origin, true));
        self.sync()?;
        self.resume_parked(&self.targets[self.rank()], self.own_control());
        loop {
            let mut books = self.books()?;
            books.epochs.exposed = false;
            match (books.epochs.access, books.epochs.held().last().copied()) {
                (Access::Locks, Some(target)) => {
                    drop(books);
                    self.unlock(target)?;
                }
                (Access::LockAll { .. }, _) => {
                    drop(books);
                    self.unlock_all()?;
                }
                (Access::Started, _) => {
                    while let Some((target, _)) = books.epochs.pop_hold() {
                        self.targets[target].set_gate(Gate::CLOSED);
                    }
                    books.epochs.access = Access::Closed;
                }
                _ => return Ok(()),
            }
        }
    }
}
