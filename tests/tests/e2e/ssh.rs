//! Hosts reached by SSH.
