//! Every failure ends in an error that names its cause, soon, and a job leaves nothing behind.

mod back_pressure;
mod beside_mpi;
mod dead_peers;
mod ends;
mod exposure;
mod first_contact;
mod hosts;
mod lifecycle;
mod lost_data;
mod mismatches;
mod process;
mod random_deaths;
mod shortages;
mod silence;
mod stalls;
mod starvation;
mod verdicts;
