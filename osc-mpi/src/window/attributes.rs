//! A window's attributes. The host numbers the keys, so that they differ from all its others.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Win, Window};
use crate::error::{Error, Result, error};
use crate::host::{check, hidden, sys};

/// Every key that lives, with the program's reference until it frees that.
static KEYS: Mutex<BTreeMap<c_int, Option<Arc<Key>>>> = Mutex::new(BTreeMap::new());

/// It lives until the program has freed it and no attribute has it.
pub struct Key {
    number: c_int,
    delete: sys::MPI_Win_delete_attr_function,
    state: *mut c_void,
    #[cfg(mpich)]
    proxy: std::sync::OnceLock<Proxy>,
    #[cfg(not(mpich))]
    fortran: Option<FortranDelete>,
}

/// A delete callback in Fortran, given the window, the key, the value, the state and the error code.
#[cfg(not(mpich))]
pub type FortranDelete =
    unsafe extern "C" fn(*mut c_int, *mut c_int, *mut isize, *mut isize, *mut c_int);

/// Calls a delete callback by the conventions of its language, given its window, its key, the
/// [kind](Value::kind) of the value, the value and the state.
#[cfg(mpich)]
pub type Proxy = unsafe extern "C" fn(
    sys::MPI_Win_delete_attr_function,
    sys::MPI_Win,
    c_int,
    c_int,
    *mut c_void,
    *mut c_void,
) -> c_int;

/// What an attribute holds.
#[derive(Clone)]
pub enum Value {
    Pointer(*mut c_void),
    /// Set from Fortran. C is given its address.
    Integer(Arc<isize>),
}

// SAFETY: the state is only handed back to the program.
unsafe impl Send for Key {}
// SAFETY: as above.
unsafe impl Sync for Key {}

/// The values of the predefined attributes, most of which the program reads through a pointer.
pub struct Facts {
    base: *mut u8,
    size: isize,
    unit: c_int,
    pub flavor: c_int,
    model: c_int,
}

/// The program's own attributes, oldest first.
#[derive(Default)]
pub struct Attributes(Mutex<Vec<(Arc<Key>, Value)>>);

impl Key {
    /// Takes charge of a key that the host has made.
    pub fn adopt(number: c_int, delete: sys::MPI_Win_delete_attr_function, state: *mut c_void) {
        let key = Self {
            number,
            delete,
            state,
            #[cfg(mpich)]
            proxy: Default::default(),
            #[cfg(not(mpich))]
            fortran: None,
        };
        KEYS.lock().insert(number, Some(Arc::new(key)));
    }

    /// The same, for one that Open MPI's Fortran binding has made.
    #[cfg(not(mpich))]
    pub fn adopt_fortran(number: c_int, fortran: Option<FortranDelete>, state: isize) {
        let state = ptr::with_exposed_provenance_mut(state as usize);
        KEYS.lock().insert(number, Some(Arc::new(Self { number, delete: None, state, fortran })));
    }

    /// Has a new key's callback called through `proxy`, if it is a key for windows.
    #[cfg(mpich)]
    pub fn set_proxy(number: c_int, proxy: Proxy) {
        if let Some(Some(key)) = KEYS.lock().get(&number) {
            let _ = key.proxy.set(proxy);
        }
    }

    /// Gives up the program's reference, and says whether the key is in this library's charge.
    /// While attributes keep it alive, freeing it again does nothing.
    pub fn release(number: c_int) -> bool {
        let key = KEYS.lock().get_mut(&number).map(Option::take);
        key.is_some()
    }

    fn find(number: c_int) -> Result<Arc<Self>> {
        let key = KEYS.lock().get(&number).cloned().flatten();
        key.ok_or_else(|| error!(ERR_KEYVAL, "{number} is not a key from MPI_Win_create_keyval"))
    }

    fn delete(&self, win: Win, value: &Value) -> Result<()> {
        // SAFETY: the program gave the callback for this, and its binding the proxy.
        let code = self.delete.map(|delete| unsafe {
            #[cfg(mpich)]
            if let Some(proxy) = self.proxy.get() {
                let bits = ptr::with_exposed_provenance_mut(value.for_fortran() as usize);
                return proxy(self.delete, win.0, self.number, value.kind(), bits, self.state);
            }
            delete(win.0, self.number, value.for_c(), self.state)
        });
        #[cfg(not(mpich))]
        let code = code.or(self.fortran.map(|delete| {
            let (mut win, mut key) = (win.to_integer().unwrap_or(0), self.number);
            let (mut value, mut state) =
                (value.for_fortran(), self.state.expose_provenance() as isize);
            let mut code = sys::SUCCESS;
            // SAFETY: the program gave the callback for this.
            unsafe { delete(&mut win, &mut key, &mut value, &mut state, &mut code) };
            code
        }));
        match code {
            None | Some(sys::SUCCESS) => Ok(()),
            Some(code) => Err(Error::new(code, "an attribute's delete callback failed")),
        }
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        KEYS.lock().remove(&self.number);
        // SAFETY: the host made the key, and nothing has it any more.
        let _ = check(unsafe { hidden!(PMPI_Win_free_keyval(&raw mut self.number)) });
    }
}

impl Value {
    fn for_c(&self) -> *mut c_void {
        match self {
            Self::Pointer(pointer) => *pointer,
            Self::Integer(integer) => Arc::as_ptr(integer).cast_mut().cast(),
        }
    }

    fn for_fortran(&self) -> isize {
        match self {
            Self::Pointer(pointer) => pointer.expose_provenance() as isize,
            Self::Integer(integer) => **integer,
        }
    }

    /// MPICH's number for the variant.
    #[cfg(mpich)]
    fn kind(&self) -> c_int {
        matches!(self, Self::Integer(_)).into()
    }
}

impl Facts {
    pub fn new(base: *mut u8, size: isize, unit: isize, flavor: c_int) -> Self {
        let unit = unit.try_into().unwrap_or(sys::UNDEFINED);
        Self { base, size, unit, flavor, model: sys::WIN_UNIFIED }
    }
}

impl Window {
    pub fn attribute(&self, key: c_int) -> Result<Option<*mut c_void>> {
        fn address<T>(fact: &T) -> *mut c_void {
            ptr::from_ref(fact).cast_mut().cast()
        }
        Ok(Some(match key {
            sys::WIN_BASE => self.facts.base.cast(),
            sys::WIN_SIZE => address(&self.facts.size),
            sys::WIN_DISP_UNIT => address(&self.facts.unit),
            sys::WIN_CREATE_FLAVOR => address(&self.facts.flavor),
            sys::WIN_MODEL => address(&self.facts.model),
            _ => return Ok(self.attributes.find(key)?.1.map(|value| value.for_c())),
        }))
    }

    /// Fortran is given values, never their addresses. In MPICH its predefined keys follow C's.
    pub fn fortran_attribute(&self, key: c_int) -> Result<Option<isize>> {
        Ok(Some(match key.wrapping_sub(cfg!(mpich).into()) {
            sys::WIN_BASE => self.facts.base.expose_provenance() as isize,
            sys::WIN_SIZE => self.facts.size,
            sys::WIN_DISP_UNIT => self.facts.unit as isize,
            sys::WIN_CREATE_FLAVOR => self.facts.flavor as isize,
            sys::WIN_MODEL => self.facts.model as isize,
            _ => return Ok(self.attributes.find(key)?.1.map(|value| value.for_fortran())),
        }))
    }
}

// No lock is held during a callback, which may use the window's attributes itself.
impl Attributes {
    pub fn set(&self, win: Win, key: c_int, value: Value) -> Result<()> {
        let key = Key::find(key)?;
        self.delete(win, key.number)?;
        self.0.lock().push((key, value));
        Ok(())
    }

    /// If the callback fails, the attribute stays.
    pub fn delete(&self, win: Win, number: c_int) -> Result<()> {
        if let (key, Some(value)) = self.find(number)? {
            key.delete(win, &value)?;
            self.0.lock().retain(|(key, _)| key.number != number);
        }
        Ok(())
    }

    /// Deletes them all, newest first, and returns the first failure.
    pub(super) fn clear(&self, win: Win) -> Result<()> {
        let newest = || self.0.lock().pop();
        let deleted = std::iter::from_fn(newest).map(|(key, value)| key.delete(win, &value));
        deleted.fold(Ok(()), Result::and)
    }

    /// A key that the program has freed still finds the attributes that have it.
    fn find(&self, number: c_int) -> Result<(Arc<Key>, Option<Value>)> {
        let found = self.0.lock().iter().find(|(key, _)| key.number == number).cloned();
        found.map_or_else(|| Ok((Key::find(number)?, None)), |(key, value)| Ok((key, Some(value))))
    }
}
