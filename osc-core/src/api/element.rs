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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Complex;

    #[test]
    fn a_type_is_described_without_its_modules() {
        assert_eq!(describe::<[Complex<f32>; 2]>(), "[Complex<f32>; 2] (16 bytes)");
    }
}
