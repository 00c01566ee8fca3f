//! A connection's puts and gets, which only ever touch bounce buffers.

use super::{Connection, Network};
use crate::error::error;
use crate::sys::cma::Direction;
use crate::sys::ucp::MemoryType;
use crate::{Error, Result};

impl Connection {
    /// Drops `kept` only once the endpoint is closed, when no put or get of either end can use it.
    pub fn keep(&mut self, kept: impl Send + 'static) {
        self.kept.push(Box::new(kept));
    }

    /// Takes the key to some of the peer's memory, and gives its number.
    ///
    /// # Safety
    ///
    /// The peer is trusted to have had UCX pack it.
    pub unsafe fn add_key(&mut self, packed: &[u8]) -> Result<usize> {
        // SAFETY: the caller's promise, and the worker is locked.
        let key = unsafe { self.endpoint.unpack_key(packed) };
        self.keys.push(key.map_err(|why| error!(Transport, "UCX refuses the owner's key: {why}"))?);
        Ok(self.keys.len() - 1)
    }

    /// Has its link fail, once that has taken what has come.
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// Starts a put or a get of `len` bytes, not 0, and gives what it has to have [finished](Self::has_finished)
    /// for those to have arrived.
    ///
    /// # Safety
    ///
    /// The local bytes are [kept](Self::keep), and the key with this number covers the remote ones.
    pub unsafe fn copy(
        &mut self,
        network: &mut Network,
        (is_put, len): (bool, usize),
        (local, memory): (*mut u8, MemoryType),
        (remote, key): (u64, usize),
    ) -> Result<u64> {
        let (endpoint, key, Network { alert, spare, unread, .. }) =
            (self.endpoint, &self.keys[key], network);
        let mut add = |started| self.requests.add(started, Vec::new(), spare);
        // As in a window's flush, a get follows a put: the batch may go by another rail, and overtake it.
        let (byte, last) =
            ((unread.as_ptr(), MemoryType::Host), remote.wrapping_add(len as u64 - 1));
        let way = if is_put { Direction::Write } else { Direction::Read };
        // SAFETY: the caller's promise. The worker is locked, and the key and the network outlast the endpoint.
        unsafe {
            add(endpoint.copy(way, (local, memory), (remote, len), key, alert))?;
            if is_put {
                add(endpoint.copy(Direction::Read, byte, (last, 1), key, alert))?;
                add(endpoint.flush(alert))?;
            }
        }
        Ok(self.finished + self.requests.0.len() as u64)
    }

    pub fn has_finished(&self, requests: u64) -> bool {
        self.finished >= requests
    }
}
