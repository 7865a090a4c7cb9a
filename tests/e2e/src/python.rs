//! A tree's own Python.

mod loading;
mod pillar;
mod runners;
mod workers;
