//! A tree's own Python.

mod pillar;
mod runners;
