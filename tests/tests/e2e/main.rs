//! The promises of the manual, tried with real processes.

mod bad_input;
mod demo;
mod discovery;
mod drivers;
mod events;
mod fan_out;
mod functions;
mod jobs;
mod masters;
mod mine;
mod output;
mod registration;
mod sessions;
mod ssh;
mod targeting;
