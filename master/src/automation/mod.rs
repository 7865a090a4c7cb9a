//! Work that the master starts on its own: the [`reactor`], the steps of [`runs`], and
//! updating the units of [`plans`].

pub(crate) mod plans;
pub(crate) mod reactor;
pub(crate) mod runs;
pub(crate) mod wheel;
