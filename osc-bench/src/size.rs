//! Byte counts as people write them.

use std::fmt::{self, Display};
use std::str::FromStr;

/// A number of bytes. `K`, `M` and `G` are powers of 1024, with or without `B` or `iB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const MALFORMED: &str = "expected a whole number of bytes, such as 8, 4K or 1MiB";
        let digits = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
        let (number, unit) = text.split_at(digits);
        let shift = match unit.trim_start().to_ascii_lowercase().as_str() {
            _ if number.is_empty() => return Err(MALFORMED),
            "" | "b" => 0,
            "k" | "kb" | "kib" => 10,
            "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            _ => return Err(MALFORMED),
        };
        let bytes = number.parse().ok().and_then(|number: usize| number.checked_mul(1 << shift));
        bytes.map(Self).ok_or("more bytes than this machine can address")
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
            .into_iter()
            .find(|&(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= shift)
            .unwrap_or((0, "B"));
        write!(f, "{} {unit}", self.0 >> shift)
    }
}

#[cfg(test)]
mod tests {
    use super::Size;

    #[test]
    fn units_are_powers_of_1024_in_any_spelling() {
        for (text, bytes) in [("8", 8), ("8B", 8), ("4K", 4096), ("4kb", 4096), ("1MiB", 1 << 20)] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn malformed_and_overflowing_sizes_are_refused() {
        for text in ["", "K", "-8", "1.5K", "4X", "99999999999999999999", "17179869184G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_prints_exactly_in_its_largest_unit() {
        for text in ["0 B", "1025 B", "1536 KiB", "4 MiB", "2 GiB"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), text);
        }
    }
}
