//! Principals, and the rules that say what each may do.
//!
//! A [`Policy`] is the rules in the master's settings. It gives the [`Rights`] of a [`Principal`],
//! which answer whether a runner may be called, and on which [`Hosts`] a function may run. The
//! master resolves those hosts, so nothing here reads the fleet, the disk or the clock.

mod arguments;
#[cfg(test)]
mod fuzz;
mod hosts;
mod patterns;
mod perms;
mod policy;
mod principal;
mod rights;
mod rule;
mod syntax;
#[cfg(test)]
mod tests;

pub use hosts::Hosts;
pub use perms::Perms;
pub use policy::Policy;
pub use principal::{Origin, Principal, TokenRef, Via, Who};
pub use rights::{Need, Rights};
pub use rule::Rule;

/// The rules do not admit a request. The text names nothing that the user cannot see.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("permission denied: {0}")]
pub struct Denied(pub String);
