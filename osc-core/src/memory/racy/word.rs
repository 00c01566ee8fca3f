//! Relaxed atomic loads and stores of 4 and 8 bytes. Under loom, a model's words are loom's atomics.
//!
//! On x86-64 each is a plain `mov`, which takes any address. Writing that out spares the check.
//!
//! Each `unsafe fn` requires a pointer that is valid for the access and that [`fits`].

#[inline(always)]
pub(super) fn fits<T>(at: *const T) -> bool {
    cfg!(all(target_arch = "x86_64", not(osc_loom))) || at.addr().is_multiple_of(size_of::<T>())
}

macro_rules! word {
    ($read:ident, $write:ident, $word:ty, $atomic:ty, $register:literal) => {
        #[inline(always)]
        pub(super) unsafe fn $read(from: *const $word) -> $word {
            let word;
            // SAFETY: the caller's promise.
            unsafe {
                #[cfg(all(target_arch = "x86_64", not(osc_loom)))]
                std::arch::asm!(
                    concat!("mov ", $register, ", [{at}]"), word = lateout(reg) word, at = in(reg) from,
                    options(nostack, readonly, preserves_flags),
                );
                #[cfg(any(not(target_arch = "x86_64"), osc_loom))]
                (word = (*from.cast::<$atomic>()).load(std::sync::atomic::Ordering::Relaxed));
            }
            word
        }

        #[inline(always)]
        pub(super) unsafe fn $write(to: *mut $word, word: $word) {
            // SAFETY: the caller's promise.
            unsafe {
                #[cfg(all(target_arch = "x86_64", not(osc_loom)))]
                std::arch::asm!(
                    concat!("mov [{at}], ", $register), word = in(reg) word, at = in(reg) to,
                    options(nostack, preserves_flags),
                );
                #[cfg(any(not(target_arch = "x86_64"), osc_loom))]
                (*to.cast::<$atomic>()).store(word, std::sync::atomic::Ordering::Relaxed);
            }
        }
    };
}

word!(read_4, write_4, u32, std::sync::atomic::AtomicU32, "{word:e}");
word!(read_8, write_8, u64, crate::shim::AtomicU64, "{word}");
