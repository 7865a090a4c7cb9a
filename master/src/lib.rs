//! Brine's master service and its clients.

mod database;
mod events;
mod index;
mod registry;
mod targeting;
