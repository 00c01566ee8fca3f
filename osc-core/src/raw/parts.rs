//! Checking an operation as a whole and then issuing it in parts, for buffers that are staged.

use std::iter;
use std::ops::Range;

use super::dispatch::check_elements;
use super::target::Target;
use super::{Operation, Request, Shape, Window, pieces};
use crate::Result;
use crate::path::transfer::Transfer;

impl Target {
    /// Checks an operation's shape and bounds. Returns its transfers, and the bytes that they lie in.
    pub(crate) fn transfers<'a>(
        &self,
        operation: Operation,
        shape: Shape<'a>,
        displacement: usize,
    ) -> Result<(impl Iterator<Item = Transfer> + use<'a>, Range<usize>)> {
        let Operation { action, source, result, .. } = operation;
        let (one, many, whole) = match shape {
            Shape::Contiguous(len) => {
                check_elements(action, len)?;
                let offset = self.locate(displacement, 0..len as i128)?;
                let transfer = Transfer::contiguous(action, source, result, offset, len);
                ((len != 0).then_some(transfer), None, offset..offset + len)
            }
            Shape::Layouts(layouts) => match self.place(action, layouts, displacement)? {
                Some((offset, whole)) => {
                    (None, Some(pieces::zip(operation, layouts, offset)), whole)
                }
                None => (None, None, 0..0),
            },
        };
        Ok((one.into_iter().chain(many.into_iter().flatten()), whole))
    }
}

impl Window {
    /// Issues part of one of an operation's [transfers](Target::transfers), and sends it at once.
    ///
    /// # Safety
    ///
    /// `target` is this window's. The part's buffers are valid until the request has ended.
    pub(crate) unsafe fn request_part(
        &self,
        part: Transfer,
        whole: Range<usize>,
        target: &Target,
    ) -> Result<Request> {
        let is_plain = part.action.kernel().is_none() && part.target.count == 1;
        let way = (target, if is_plain { target.path } else { target.path_for_packed() });
        // SAFETY: the part has been checked, and the caller vouches for its buffers.
        self.request_of(|completion| unsafe {
            self.dispatch(part.action, iter::once(part), whole, way, completion)
        })
    }
}
