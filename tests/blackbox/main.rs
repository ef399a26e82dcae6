//! The real binary, through its listeners. `tests/run` runs all of it once on each kind of store.

mod main_job;
