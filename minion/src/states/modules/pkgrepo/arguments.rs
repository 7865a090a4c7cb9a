//! The arguments of the `pkgrepo` states.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_system::checked_text;
use brine_system::packages::boolean;
use brine_wire::value::Value;
use serde::Deserialize;

checked_text!(
    /// One field of a sources list entry.
    Part,
    |text| {
        let is_forbidden = |it: char| it.is_control() || "#[]".contains(it);
        ensure!(!text.contains(is_forbidden), "expected one line without `#`, `[` and `]`");
        Ok(())
    }
);

#[derive(Deserialize)]
pub(super) struct Managed {
    pub(super) name: String,
    pub(super) ppa: Option<String>,
    pub(super) ppa_auth: Option<Part>,
    pub(super) file: Option<PathBuf>,
    #[serde(default)]
    pub(super) clean_file: bool,
    pub(super) uri: Option<Part>,
    pub(super) dist: Option<Part>,
    pub(super) comps: Option<OneOrMany<Part>>,
    pub(super) architectures: Option<OneOrMany<Part>>,
    pub(super) signedby: Option<Part>,
    pub(super) trusted: Option<Value>,
    pub(super) comments: Option<OneOrMany<String>>,
    pub(super) enabled: Option<Value>,
    pub(super) disabled: Option<Value>,
    pub(super) key_url: Option<String>,
    pub(super) key_text: Option<String>,
    pub(super) keyid: Option<OneOrMany<String>>,
    pub(super) keyserver: Option<String>,
    pub(super) allow_insecure_key: Option<bool>,
    pub(super) aptkey: Option<bool>,
    pub(super) refresh: Option<Value>,
    pub(super) refresh_db: Option<Value>,
    #[serde(default)]
    pub(super) consolidate: bool,
    /// Ignored by apt, which has no field for a title.
    #[serde(rename = "humanname")]
    _humanname: Option<String>,
    /// apt checks signatures unless the entry says `trusted=yes`.
    pub(super) gpgcheck: Option<Value>,
}

impl Managed {
    /// `None` if neither `refresh` nor `refresh_db` is given.
    pub(super) fn wants_refresh(&self) -> Result<Option<bool>> {
        let given = self.refresh.as_ref().or(self.refresh_db.as_ref());
        given.map(|it| boolean(it).context("`refresh` must be true or false")).transpose()
    }

    /// `None` if neither `enabled` nor `disabled` is given.
    pub(super) fn is_disabled(&self) -> Result<Option<bool>> {
        let read = |value| boolean(value).context("`enabled` and `disabled` must be true or false");
        Ok(match (&self.enabled, &self.disabled) {
            (Some(_), Some(_)) => bail!("only one of `enabled` and `disabled` can be given"),
            (Some(enabled), None) => Some(!read(enabled)?),
            (None, disabled) => disabled.as_ref().map(read).transpose()?,
        })
    }
}

#[derive(Deserialize)]
pub(super) struct Absent {
    pub(super) name: String,
    pub(super) ppa: Option<String>,
    pub(super) keyid: Option<String>,
    #[serde(default)]
    pub(super) keyid_ppa: bool,
}
