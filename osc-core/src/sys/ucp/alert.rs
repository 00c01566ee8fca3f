//! UCX's completion callbacks, which tell a worker which requests are worth looking at.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use ucx_sys::{self as sys, ucp_op_attr_t};

use crate::shim::BriefMutex;

/// The ids of one worker's [`Alert`]s whose requests have completed.
#[derive(Clone, Default)]
pub(crate) struct Alerts(Arc<BriefMutex<Vec<u32>>>);

/// Puts its id in its worker's [`Alerts`] when a request that was started with it completes.
pub(crate) struct Alert {
    alerts: Alerts,
    id: u32,
}

impl Alerts {
    /// It is boxed since UCX keeps its address.
    pub fn alert(&self, id: u32) -> Box<Alert> {
        Box::new(Alert { alerts: self.clone(), id })
    }

    #[inline]
    pub fn pop(&self) -> Option<u32> {
        self.0.lock().pop()
    }
}

impl Alert {
    /// The parameters of an operation that raises this alert.
    #[inline]
    pub(super) fn params(&self) -> sys::ucp_request_param_t {
        let fields =
            ucp_op_attr_t::UCP_OP_ATTR_FIELD_CALLBACK | ucp_op_attr_t::UCP_OP_ATTR_FIELD_USER_DATA;
        let mut params = sys::ucp_request_param_t {
            op_attr_mask: fields.0,
            user_data: ptr::from_ref(self).cast_mut().cast(),
            ..Default::default()
        };
        params.cb.send = Some(on_completion);
        params
    }
}

unsafe extern "C" fn on_completion(_: *mut c_void, _: sys::ucs_status_t, alert: *mut c_void) {
    // SAFETY: an alert outlives its requests, and UCX makes no callback for one that is freed.
    let Alert { alerts, id } = unsafe { &*alert.cast::<Alert>() };
    let mut raised = alerts.0.lock();
    if raised.last() != Some(id) {
        raised.push(*id);
    }
}
