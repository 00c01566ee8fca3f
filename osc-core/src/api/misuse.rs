//! The misuses that the types forbid.
//!
//! An operation needs an epoch:
//!
//! ```compile_fail,E0599
//! # use osc_core::*;
//! # fn misuse(window: Window<u64>) -> Result<()> {
//! window.put(&[1], 0, 0)?;
//! # Ok(()) }
//! ```
//!
//! An epoch cannot be used after its end, nor ended twice:
//!
//! ```compile_fail,E0382
//! # use osc_core::*;
//! # fn misuse(window: Window<u64>) -> Result<()> {
//! let epoch = window.lock_all()?;
//! epoch.unlock()?;
//! epoch.put(&[1], 0, 0)?;
//! # Ok(()) }
//! ```
//!
//! It cannot end while a thread may still use it:
//!
//! ```compile_fail,E0505
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>) -> Result<()> {
//! std::thread::scope(|threads| {
//!     let shared = &epoch;
//!     threads.spawn(move || shared.put(&[1], 0, 0));
//!     epoch.unlock()
//! })?;
//! # Ok(()) }
//! ```
//!
//! Nor can a fence's phase:
//!
//! ```compile_fail,E0502
//! # use osc_core::*;
//! # fn misuse(mut fence: Fence<u64>) -> Result<()> {
//! std::thread::scope(|threads| {
//!     threads.spawn(|| fence.put(&[1], 0, 0));
//!     fence.next_phase()
//! })?;
//! # Ok(()) }
//! ```
//!
//! A window cannot be freed during an epoch:
//!
//! ```compile_fail,E0505
//! # use osc_core::*;
//! # fn misuse(window: Window<u64>) -> Result<()> {
//! let epoch = window.lock_all()?;
//! window.free()?;
//! epoch.unlock()?;
//! # Ok(()) }
//! ```
//!
//! Its memory is not a slice during an epoch:
//!
//! ```compile_fail,E0502
//! # use osc_core::*;
//! # fn misuse(mut window: Window<u64>) -> Result<()> {
//! let epoch = window.lock_all()?;
//! window.with_local(|local| local[0] = 1)?;
//! epoch.unlock()?;
//! # Ok(()) }
//! ```
//!
//! That slice cannot outlive its lock:
//!
//! ```compile_fail
//! # use osc_core::*;
//! # fn misuse(mut window: Window<u64>) -> Result<()> {
//! let local = window.with_local(|local| local)?;
//! # Ok(()) }
//! ```
//!
//! A slice that a read-only epoch has lent cannot outlive it, and nothing else can use the window meanwhile:
//!
//! ```compile_fail,E0505
//! # use osc_core::*;
//! # fn misuse(parts: ReadOnly<u64>) -> Result<u64> {
//! let part = parts.part(1)?;
//! parts.end()?;
//! Ok(part[0])
//! # }
//! ```
//!
//! ```compile_fail,E0502
//! # use osc_core::*;
//! # fn misuse(mut window: Window<u64>) -> Result<()> {
//! let view = window.local();
//! let parts = window.read_only()?;
//! view.store(0, 1)?;
//! # Ok(()) }
//! ```
//!
//! A view of a peer cannot outlive its epoch:
//!
//! ```compile_fail,E0505
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>) -> Result<()> {
//! let view = epoch.view(1)?;
//! epoch.unlock()?;
//! view.store(0, 1)?;
//! # Ok(()) }
//! ```
//!
//! Nor can it if the epoch owns its window:
//!
//! ```compile_fail,E0505
//! # use osc_core::*;
//! # fn misuse(epoch: OwnedLockAll<u64>) -> Result<()> {
//! let view = epoch.view(1)?;
//! epoch.unlock()?;
//! view.store(0, 1)?;
//! # Ok(()) }
//! ```
//!
//! The local view cannot outlive its window:
//!
//! ```compile_fail,E0505
//! # use osc_core::*;
//! # fn misuse(window: Window<u64>) -> Result<()> {
//! let view = window.local();
//! window.free()?;
//! view.load(0)?;
//! # Ok(()) }
//! ```
//!
//! A lock on one target stays on its thread:
//!
//! ```compile_fail,E0277
//! # use osc_core::*;
//! # fn misuse(lock: Lock<u64>) -> Result<()> {
//! std::thread::scope(|threads| drop(threads.spawn(move || lock.unlock())));
//! # Ok(()) }
//! ```
//!
//! A scope's buffer cannot end before the scope does:
//!
//! ```compile_fail,E0597
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>) -> Result<()> {
//! epoch.scope(|s| {
//!     let mut buffer = [0];
//!     s.get(&mut buffer, 0, 0)
//! })?;
//! # Ok(()) }
//! ```
//!
//! It cannot be read while it is being filled:
//!
//! ```compile_fail,E0503
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>, mut buffer: [u64; 1]) -> Result<()> {
//! epoch.scope(|s| {
//!     s.get(&mut buffer, 0, 0)?;
//!     Ok(buffer[0])
//! })?;
//! # Ok(()) }
//! ```
//!
//! A scope settles one thread's operations, so no other may use it:
//!
//! ```compile_fail,E0277
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>) -> Result<()> {
//! epoch.scope(|s| std::thread::scope(|it| it.spawn(|| s.put(&[1], 0, 0)).join().unwrap()))?;
//! # Ok(()) }
//! ```
//!
//! A request, which could be forgotten, cannot borrow its buffer:
//!
//! ```compile_fail,E0277
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>, buffer: &mut [u64]) -> Result<()> {
//! let request = epoch.request_get(buffer, 0, 0);
//! # Ok(()) }
//! ```
//!
//! Nor can it own one that moves with it:
//!
//! ```compile_fail,E0277
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>) -> Result<()> {
//! let request = epoch.request_get([0; 4], 0, 0);
//! # Ok(()) }
//! ```
//!
//! A buffer has the window's element type:
//!
//! ```compile_fail,E0277
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<u64>) -> Result<()> {
//! epoch.put(&[1.0f64], 0, 0)?;
//! # Ok(()) }
//! ```
//!
//! No element has bytes that a peer could make invalid:
//!
//! ```compile_fail,E0277
//! # use osc_core::*;
//! # fn misuse(world: World) -> Result<()> {
//! world.allocate::<bool>(1)?;
//! # Ok(()) }
//! ```
//!
//! Only numbers have atomics:
//!
//! ```compile_fail,E0599
//! # use osc_core::*;
//! # fn misuse(epoch: LockAll<[u8; 3]>) -> Result<()> {
//! epoch.fetch_op(Op::Replace, [1, 2, 3], 0, 0)?;
//! # Ok(()) }
//! ```
//!
//! Skipping a lock is not safe:
//!
//! ```compile_fail,E0133
//! # use osc_core::*;
//! # fn misuse(window: Window<u64>) -> Result<()> {
//! window.lock_all_unchecked()?.unlock()?;
//! # Ok(()) }
//! ```
