//! Small real programs, for any number of ranks. Each has a twin in C in `peers/`.

pub mod bfs;
pub mod collectives;
pub mod gups;
pub mod halo;
pub mod hash_table;
pub mod kmer;
pub mod lists;
pub mod matmul;
mod tile;

/// SplitMix64's finalizer: a bijection that scatters consecutive numbers, and keeps 0 for 0.
#[inline]
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The rank and the index there that `hash` picks, evenly, from `len` places on each of `ranks`.
#[inline]
fn place(hash: u64, ranks: usize, len: usize) -> (usize, usize) {
    let scale = |half: u64, range: usize| ((half * range as u64) >> 32) as usize;
    (scale(hash >> 32, ranks), scale(hash & 0xffff_ffff, len))
}

/// The number below `len` that `hash` picks, evenly.
#[inline]
fn below(hash: u64, len: usize) -> usize {
    ((u128::from(hash) * len as u128) >> 64) as usize
}
