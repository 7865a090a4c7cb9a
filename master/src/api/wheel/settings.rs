//! What the wheel's `config.values` shows. A setting is shown only if it is listed here, so a new
//! or misspelt one cannot leak.

use brine_runtime::config::Settings;
use brine_runtime::url;
use brine_wire::MemberId;
use brine_wire::value::{Map, Value};

use crate::audit::masked;

/// Settings that hold no secret, and no user's rules.
const SHOWN: &str = "
    auto_accept cli_summary cluster_id cluster_peers cluster_pool_port event_log_max_age
    event_log_max_bytes file_roots interface keep_jobs_seconds log_level netapi_enable_clients
    pillar_roots presence_events ret_port show_jid show_timeout state_compress_ids state_output
    state_output_pct state_output_profile state_verbose timeout";

/// These name minions.
const SHOWN_WITH_IDS: &str = "nodegroups resource_collectors";

/// The prefix of the settings that exist only for SaltGUI to read.
const SALTGUI_PREFIX: &str = "saltgui_";

#[derive(Default)]
pub(crate) struct PublicSettings(Map);

impl PublicSettings {
    /// Call this once every section has been read, so that their defaults are known.
    pub(crate) fn read(settings: &Settings, id: &MemberId) -> Self {
        let given = settings.values();
        let of_saltgui = given.keys().map(|key| key.as_str());
        let of_saltgui = of_saltgui.filter(|key| key.starts_with(SALTGUI_PREFIX));
        let mut shown = Map::from_iter([("id".to_owned(), Value::from(id.as_str()))]);
        for name in
            SHOWN.split_whitespace().chain(SHOWN_WITH_IDS.split_whitespace()).chain(of_saltgui)
        {
            let value = given.get(name).filter(|value| !value.is_null()).cloned();
            if let Some(mut value) = value.or_else(|| settings.default_of(name)) {
                hide_credentials(&mut value);
                shown.insert(name, value);
            }
        }
        Self(masked(&shown.into()).as_object().cloned().unwrap_or_default())
    }

    pub(super) fn shown(&self, with_ids: bool) -> Value {
        let mut shown = self.0.clone();
        shown
            .retain(|name, _| with_ids || !SHOWN_WITH_IDS.split(' ').any(|it| name.as_str() == it));
        shown.into()
    }
}

fn hide_credentials(value: &mut Value) {
    match value {
        Value::String(text) => *text = url::without_credentials(text),
        Value::Array(items) => items.iter_mut().for_each(hide_credentials),
        Value::Object(entries) => entries.values_mut().for_each(hide_credentials),
        _ => {}
    }
}
