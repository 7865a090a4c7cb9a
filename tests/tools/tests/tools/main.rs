//! End-to-end tests of the demo, the benchmark and the campaign. They are slow, so they run only in
//! CI and with `tests/run -- --include-ignored`.

mod campaign;
mod demo;
