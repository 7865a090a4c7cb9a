//! The promises of the manual, tried with real processes.

mod bad_input;
mod banks;
mod cluster;
mod demo;
mod discovery;
mod drivers;
mod events;
mod fan_out;
mod files;
mod functions;
mod git;
mod inventories;
mod jobs;
mod keys;
mod masters;
mod mine;
mod output;
mod pillar;
mod reactor;
mod register_calls;
mod registration;
mod sessions;
mod ssh;
mod states;
mod targeting;
