//! `event.*`

use super::HostFunction;

pub(super) const FUNCTIONS: &[HostFunction] = &[];
