//! The one error type, and the wrapper that hands an object back with it.

use std::fmt::Display;

/// The result of any call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong: a [kind](ErrorKind) for programs, and a message with the values for people.
///
/// It is one pointer wide, so that a `Result<()>` comes back in a register.
#[derive(Clone, thiserror::Error, derive_more::Debug)]
#[error("{}", .0.message)]
// `main` and `unwrap` print errors with `Debug`, so it reads well too.
#[debug("{:?}: {}", _0.kind, _0.message)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    message: String,
}

/// The classes of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The epochs that are open, or are not, forbid the call.
    #[doc(alias = "MPI_ERR_RMA_SYNC")]
    Sync,
    /// A rank is not in the group.
    #[doc(alias = "MPI_ERR_RANK")]
    Rank,
    /// A range is not inside the target's memory or the origin's buffer.
    #[doc(alias = "MPI_ERR_RMA_RANGE")]
    Range,
    /// Memory overlaps an attached region, or is not attached.
    #[doc(alias = "MPI_ERR_RMA_ATTACH")]
    Attach,
    /// This flavour of window, or this target, does not offer the call.
    #[doc(alias = "MPI_ERR_RMA_FLAVOR")]
    Flavor,
    /// The element type lacks the operation.
    #[doc(alias = "MPI_ERR_OP")]
    Operation,
    /// Some other argument is invalid.
    Argument,
    /// The ranks of a group made different collective calls, or disagree on an argument.
    Mismatch,
    /// An `OSC_*` variable has a bad value.
    Setting,
    /// The launcher, or the program's [`Bootstrap`](crate::Bootstrap), failed.
    Launcher,
    /// The system refused memory, descriptors or a thread.
    Resource,
    /// UCX failed.
    Transport,
    /// A rank died, left without finalizing or stopped answering, and the job cannot go on. For an
    /// [`Agent`](crate::Agent), only its transfers with that peer have failed.
    PeerFailed,
    /// A rank sent what this one cannot accept.
    Protocol,
    /// The [`World`](crate::World) was finalized or dropped, or the agent closed.
    Finalized,
    /// A GPU driver is missing or failed.
    Device,
    /// Some bytes are not a region's token, or that region has been revoked.
    Token,
    /// The region is read-only.
    ReadOnly,
    /// The transfer was cancelled.
    Cancelled,
}

impl Error {
    /// An error of `kind`, as a [`Bootstrap`](crate::Bootstrap) or a language binding reports one.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, rank: None, message: message.to_string() }))
    }

    /// Lays the error at the door of the world's rank `rank`.
    pub(crate) fn caused_by(mut self, rank: usize) -> Self {
        self.0.rank = Some(rank);
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank, in the world, whose failure caused this error.
    pub fn failed_rank(&self) -> Option<usize> {
        self.0.rank
    }
}

/// An [`Error`] from a call that took an object by value, with that object, so nothing is lost.
///
/// `?` turns it into an [`Error`] and drops the object.
#[derive(thiserror::Error, derive_more::Debug)]
#[error("{error}")]
#[debug("{error:?}")]
pub struct Refused<T> {
    error: Error,
    object: T,
}

impl<T> Refused<T> {
    pub(crate) fn new(error: Error, object: T) -> Self {
        Self { error, object }
    }

    /// Gives `object` back, with the error of `outcome` if it has one.
    pub(crate) fn unless(outcome: Result<()>, object: T) -> Result<T, Self> {
        match outcome {
            Ok(()) => Ok(object),
            Err(error) => Err(Self { error, object }),
        }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The object that the call was given.
    pub fn into_inner(self) -> T {
        self.object
    }

    /// Both the reason and the object.
    pub fn into_parts(self) -> (Error, T) {
        (self.error, self.object)
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

/// Makes an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};
