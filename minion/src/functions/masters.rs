//! `status.masters`

use super::HostFunction;

pub(super) const FUNCTIONS: &[HostFunction] = &[];
