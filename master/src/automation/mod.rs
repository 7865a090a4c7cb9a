//! Work that the master starts on its own: the [`reactor`], and updating the units of [`plans`].

pub(crate) mod plans;
pub(crate) mod reactor;
pub(crate) mod wheel;
