//! The `service` beacon, which reports whether system services are running.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::BeaconEvent;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Services {
    pub(super) services: BTreeMap<String, Service>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Service {
    #[serde(default)]
    onchangeonly: bool,
    emitatstartup: Option<bool>,
    /// How many seconds a change must last before it is reported.
    #[serde(default)]
    delay: u32,
    /// A file that the service removes when it stops cleanly.
    uncleanshutdown: Option<PathBuf>,
    /// If set, only this state is reported.
    is_running_state: Option<bool>,
    #[serde(skip)]
    last: Option<Value>,
    /// When a change that is not yet reported was first seen.
    #[serde(skip)]
    changed: Option<Instant>,
}

impl Service {
    /// Returns the event, if any, for a result of `service.status`. `after_state_run` means that a
    /// state run ended since the last poll, and a start is attributed to it and not counted as a
    /// change. A stop still counts, since it may be a crash.
    pub(super) fn evaluate(
        &mut self,
        name: &str,
        running: Value,
        now: Instant,
        after_state_run: bool,
    ) -> Option<BeaconEvent> {
        match self.last.replace(running.clone()) {
            None if self.emitatstartup == Some(false) => {}
            Some(last) if last == running => {}
            Some(_) if after_state_run && running == true => self.changed = None,
            _ => self.changed = Some(now),
        }
        let delay = Duration::from_secs(self.delay.into());
        let change_confirmed = self.changed.take_if(|changed| now - *changed >= delay).is_some();
        if self.onchangeonly && !change_confirmed
            || self.is_running_state.is_some_and(|it| running != it)
        {
            return None;
        }
        let mut state = json!({"running": running});
        if let Some(file) = self.uncleanshutdown.as_ref().filter(|_| running == false) {
            state["uncleanshutdown"] = file.exists().into();
        }
        Some(BeaconEvent {
            tag_suffix: name.into(),
            body: json!({name: state, "service_name": name}),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls once a second: `u` is up, `d` is down, and a capital is a poll after a state run.
    /// Returns `polls` with `.` for each that fired no event.
    fn fired(arguments: Value, polls: &str) -> String {
        let (mut service, start) = (Service::deserialize(arguments).unwrap(), Instant::now());
        let evaluate = |(second, poll): (u64, char)| {
            let (running, now) =
                (poll.eq_ignore_ascii_case(&'u'), start + Duration::from_secs(second));
            service.evaluate("web", running.into(), now, poll.is_uppercase()).map_or('.', |_| poll)
        };
        (0..).zip(polls.chars()).map(evaluate).collect()
    }

    #[test]
    fn each_option_selects_which_polls_fire() {
        assert_eq!(fired(json!({}), "uudd"), "uudd");
        assert_eq!(fired(json!({"is_running_state": false}), "uudd"), "..dd");
        assert_eq!(fired(json!({"onchangeonly": true}), "uuddUuDu"), "u.d...Du");
        assert_eq!(fired(json!({"onchangeonly": true, "emitatstartup": false}), "uudu"), "..du");
        assert_eq!(fired(json!({"onchangeonly": true, "is_running_state": false}), "dudd"), "d.d.");
        assert_eq!(fired(json!({"onchangeonly": true, "delay": 2}), "uuududddd"), "..u....d.");
    }

    #[test]
    fn a_stop_is_unclean_if_the_file_is_left() {
        let mut service = Service::deserialize(json!({"uncleanshutdown": "/"})).unwrap();
        let event = service.evaluate("web", false.into(), Instant::now(), false).unwrap();
        let state = json!({"running": false, "uncleanshutdown": true});
        assert_eq!(event.body, json!({"web": state, "service_name": "web"}));
    }
}
