//! The rules of `grains.filter_by` that do not depend on the type of its values.
//!
//! `data::FilterBy` applies them to wire values, and `template::salt::lookups` to a template's.

use brine_matchers::Pattern;

/// The grain that is used if the call names none.
pub(crate) const DEFAULT_GRAIN: &str = "os_family";

/// The entry that is used if no key matches and the call names no other.
pub(crate) const DEFAULT_ENTRY: &str = "default";

/// Whether a key of `lookup_dict`, which is a glob, matches a grain's text.
pub(crate) fn key_matches(key: &str, grain: &str) -> bool {
    matches!(Pattern::glob(key).matches(grain), Ok(true))
}
