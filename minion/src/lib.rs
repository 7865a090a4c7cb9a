//! Brine's minion service and its one-shot command

mod grains;
mod outbox;
mod sources;
