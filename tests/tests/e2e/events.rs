//! Events reach each master once.
