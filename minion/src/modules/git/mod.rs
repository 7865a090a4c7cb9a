//! `git.*`. Their arguments are in Salt's order up to `user`, and the later ones are keywords.

mod arguments;
mod config;
mod local;
mod remote;
