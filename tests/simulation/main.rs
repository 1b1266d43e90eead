//! Seeded runs of whole jobs. The model checks that no message is lost, doubled or overtaken, that
//! no fence ends early and that no value is stale. The tests check how each job ends.
//!
//! `SEED=n cargo test --test simulation` replays one seed, and `SEEDS=n` tries more.

mod jobs;
mod model;

mod calls;
mod costs;
mod faults;
