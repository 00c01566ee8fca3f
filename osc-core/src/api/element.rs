//! The types that windows hold.

use crate::memory::reduction::HasKernels;

/// A type that a window can hold: one for which any bytes are a value, such as a number, an array
/// of them, or a struct that derives [`bytemuck::Pod`].
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}

/// An [`Element`] that has atomic operations: an integer of up to 64 bits, a float, or a
/// [`Complex`](crate::Complex) of floats.
pub trait Number: Element + HasKernels {}

impl<T: Element + HasKernels> Number for T {}

/// What ranks compare to see that they mean the same type: its name, without the modules in it,
/// since the ranks may be different programs, and its size.
pub(super) fn describe<T>() -> String {
    let is_in_name = |c: char| c.is_alphanumeric() || "_{}".contains(c);
    let name = std::any::type_name::<T>().split_inclusive("::");
    let name: String = name
        .map(|part| part.strip_suffix("::").map_or(part, |it| it.trim_end_matches(is_in_name)))
        .collect();
    format!("{name} ({} bytes)", size_of::<T>())
}

/// A hash of what [`describe`] gives, which is quick enough for the shortest collective.
#[inline]
pub(super) fn signature<T>() -> u64 {
    // FNV-1a, which goes back to the start of a name when that turns out to be a module's.
    let (mut hash, mut before_name) = (size_of::<T>() as u64, size_of::<T>() as u64);
    for byte in std::any::type_name::<T>().bytes() {
        hash = if byte == b':' {
            before_name
        } else {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        };
        if byte.is_ascii() && !byte.is_ascii_alphanumeric() && !b"_{}".contains(&byte) {
            before_name = hash;
        }
    }
    hash
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Complex;

    #[test]
    fn a_type_is_described_without_its_modules() {
        assert_eq!(describe::<[Complex<f32>; 2]>(), "[Complex<f32>; 2] (16 bytes)");
    }

    #[test]
    fn a_signature_leaves_out_modules_and_nothing_else() {
        struct Complex<T>([T; 2]);
        assert_eq!(signature::<[Complex<f32>; 2]>(), signature::<[crate::Complex<f32>; 2]>());
        assert_ne!(signature::<Complex<f32>>(), signature::<Complex<u32>>());
        assert_ne!(signature::<u64>(), signature::<i64>());
    }
}
