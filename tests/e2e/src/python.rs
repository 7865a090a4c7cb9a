//! A tree's own Python.

mod automation;
mod check;
mod grains;
mod loading;
mod pillar;
mod runners;
mod salt_loader;
mod states;
mod sync;
mod workers;
