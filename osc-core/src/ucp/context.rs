//! The UCP context, which all threads share.

use std::ffi::{CStr, CString};
use std::{env, ptr};

use ucx_sys::{self as sys, ucp_feature, ucp_params_field};

use super::{Status, printed};
use crate::Result;

const TCP_PREFIX: &str = "TCP_";

/// Transports that share settings: the prefix of those, and the names that `UCX_TLS` knows them by.
#[derive(Clone, Copy)]
struct Family {
    prefix: &'static str,
    names: &'static [&'static str],
}

const FAMILIES: [Family; 2] = [
    Family { prefix: TCP_PREFIX, names: &["tcp", "all"] },
    Family { prefix: MEMORY_PREFIX, names: &["posix", "sysv", "sm", "shm", "mm", "all"] },
];

const MEMORY_PREFIX: &str = "MM_";

impl Family {
    fn has(&self, transport: &str) -> bool {
        self.names.contains(&transport)
    }
}

pub(crate) struct Context(sys::ucp_context_h);

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it itself.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Makes a context for a job of `ranks`. Each of `defaults` is the name of a `UCX_*` variable
    /// without that prefix, and the value it takes unless the user has set it.
    pub fn new(ranks: usize, defaults: &[(&str, &CStr)]) -> Result<Self> {
        // UCX warns of settings for a transport that it did not open, and only it knows which it
        // will. So guess from the list that it is given, and start again if that was wrong.
        let default = defaults
            .iter()
            .find(|(name, _)| *name == "TLS")
            .map(|(_, list)| list.to_string_lossy());
        let list = env::var("UCX_TLS").ok().or(default.map(String::from)).unwrap_or_default();
        let guess = FAMILIES
            .map(|family| list.starts_with('^') || list.split(',').any(|name| family.has(name)));
        let context = Self::open(ranks, defaults, guess)?;
        let names = context.transports();
        let opened = FAMILIES.map(|family| {
            names.iter().filter_map(|it| it.split('/').next()).any(|it| family.has(it))
        });
        if opened == guess {
            return Ok(context);
        }
        drop(context);
        Self::open(ranks, defaults, opened)
    }

    /// Leaves out the defaults of each of [`FAMILIES`] that is not `expected`.
    fn open(ranks: usize, defaults: &[(&str, &CStr)], expected: [bool; 2]) -> Result<Self> {
        let unwanted = |name: &str| {
            FAMILIES
                .iter()
                .zip(expected)
                .any(|(it, expected)| !expected && name.starts_with(it.prefix))
        };
        let config = Config::read()?;
        for (name, value) in defaults.iter().filter(|(name, _)| !unwanted(name)) {
            config.default_to(name, value)?;
        }
        let features = ucp_feature::UCP_FEATURE_RMA
            | ucp_feature::UCP_FEATURE_AM
            | ucp_feature::UCP_FEATURE_WAKEUP;
        let fields = ucp_params_field::UCP_PARAM_FIELD_FEATURES
            | ucp_params_field::UCP_PARAM_FIELD_MT_WORKERS_SHARED
            | ucp_params_field::UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
        let params = sys::ucp_params_t {
            field_mask: fields.0.into(),
            features: features.0.into(),
            mt_workers_shared: 1,
            estimated_num_eps: ranks,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the fields named in the mask are set, and the configuration is live.
        Status::check(unsafe { sys::ucp_init(&params, config.0, &mut handle) })
            .map_err(|status| status.failed_to("start (check UCX_TLS and UCX_NET_DEVICES)"))?;
        Ok(Self(handle))
    }

    /// The transports that UCX opened, each as `transport/device`.
    pub fn transports(&self) -> Vec<String> {
        // SAFETY: the context and the stream are live.
        let info = printed(|stream| unsafe { sys::ucp_context_print_info(self.0, stream) });
        let resources = info.lines().filter(|line| line.contains(" resource "));
        resources.filter_map(|line| Some(line.split_whitespace().last()?.to_owned())).collect()
    }

    pub(super) fn handle(&self) -> sys::ucp_context_h {
        self.0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every worker and registration holds the context, so none is left.
        unsafe { sys::ucp_cleanup(self.0) }
    }
}

/// The loader may have found a newer UCX than the headers were of, such as an MPI library's own.
fn loaded_version() -> (u32, u32) {
    let (mut major, mut minor, mut release) = (0, 0, 0);
    // SAFETY: the pointers are to integers.
    unsafe { sys::ucp_get_version(&mut major, &mut minor, &mut release) };
    (major, minor)
}

struct Config(*mut sys::ucp_config_t);

impl Config {
    fn read() -> Result<Self> {
        let mut config = ptr::null_mut();
        // SAFETY: null asks for the default prefix and no file.
        Status::check(unsafe { sys::ucp_config_read(ptr::null(), ptr::null(), &mut config) })
            .map_err(|status| status.failed_to("read the UCX_* variables"))?;
        Ok(Self(config))
    }

    fn default_to(&self, name: &str, value: &CStr) -> Result<()> {
        let is_set = |name: &str| env::var_os(format!("UCX_{name}")).is_some();
        let set_for_one =
            |rest| is_set(&format!("POSIX_{rest}")) || is_set(&format!("SYSV_{rest}"));
        if is_set(name)
            || name.strip_prefix(MEMORY_PREFIX).is_some_and(set_for_one)
            || (name == "TLS" && self.limits_tls())
        {
            return Ok(());
        }
        // Old UCX knows a transport's setting only without its prefix, new UCX only with it.
        let bare = name.strip_prefix(TCP_PREFIX).filter(|_| loaded_version() < (1, 15));
        let key = CString::new(bare.unwrap_or(name)).unwrap_or_default();
        // SAFETY: the configuration is live, and UCX copies both strings.
        Status::check(unsafe { sys::ucp_config_modify(self.0, key.as_ptr(), value.as_ptr()) })
            .map_err(|status| status.failed_to(&format!("set UCX_{name}")))
    }

    /// Whether a `ucx.conf` file has chosen the transports.
    fn limits_tls(&self) -> bool {
        let flags = sys::ucs_config_print_flags_t::UCS_CONFIG_PRINT_CONFIG;
        // SAFETY: the configuration and the stream are live, and the title is optional.
        let text = printed(|to| unsafe { sys::ucp_config_print(self.0, to, ptr::null(), flags) });
        text.lines().any(|line| line.strip_prefix("UCX_TLS=").is_some_and(|tls| tls != "all"))
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: it came from `ucp_config_read`, and a context keeps no pointer into it.
        unsafe { sys::ucp_config_release(self.0) }
    }
}
