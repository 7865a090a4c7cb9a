//! `service`: whether services are running.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::Finding;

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
    /// For how many seconds a change must last.
    #[serde(default)]
    delay: u32,
    /// A file that a clean stop removes.
    uncleanshutdown: Option<PathBuf>,
    /// The only state to tell of.
    is_running_state: Option<bool>,
    #[serde(skip)]
    last: Option<Value>,
    /// When a change was seen that has not been told.
    #[serde(skip)]
    changed: Option<Instant>,
}

impl Service {
    /// Takes the answer of `service.status`. With `follows_run`, a state run has ended since the
    /// last look and is taken to have started what is running. A stop is told all the same, since
    /// it may be a crash.
    pub(super) fn judge(
        &mut self,
        name: &str,
        running: Value,
        now: Instant,
        follows_run: bool,
    ) -> Option<Finding> {
        match self.last.replace(running.clone()) {
            None if self.emitatstartup == Some(false) => {}
            Some(last) if last == running => {}
            Some(_) if follows_run && running == true => self.changed = None,
            _ => self.changed = Some(now),
        }
        let delay = Duration::from_secs(self.delay.into());
        let is_due = self.changed.take_if(|changed| now - *changed >= delay).is_some();
        if self.onchangeonly && !is_due || self.is_running_state.is_some_and(|it| running != it) {
            return None;
        }
        let mut state = json!({"running": running});
        if let Some(file) = self.uncleanshutdown.as_ref().filter(|_| running == false) {
            state["uncleanshutdown"] = file.exists().into();
        }
        Some(Finding { subject: name.into(), body: json!({name: state, "service_name": name}) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One look a second: `u` is up, `d` is down, and a capital follows a state run.
    fn told(arguments: Value, looks: &str) -> String {
        let (mut service, start) = (Service::deserialize(arguments).unwrap(), Instant::now());
        let judge = |(second, look): (u64, char)| {
            let (running, now) =
                (look.eq_ignore_ascii_case(&'u'), start + Duration::from_secs(second));
            service.judge("web", running.into(), now, look.is_uppercase()).map_or('.', |_| look)
        };
        (0..).zip(looks.chars()).map(judge).collect()
    }

    #[test]
    fn each_option_chooses_the_looks_that_are_told() {
        assert_eq!(told(json!({}), "uudd"), "uudd");
        assert_eq!(told(json!({"is_running_state": false}), "uudd"), "..dd");
        assert_eq!(told(json!({"onchangeonly": true}), "uuddUuDu"), "u.d...Du");
        assert_eq!(told(json!({"onchangeonly": true, "emitatstartup": false}), "uudu"), "..du");
        assert_eq!(told(json!({"onchangeonly": true, "is_running_state": false}), "dudd"), "d.d.");
        assert_eq!(told(json!({"onchangeonly": true, "delay": 2}), "uuududddd"), "..u....d.");
    }

    #[test]
    fn a_stop_is_unclean_if_the_file_is_left() {
        let mut service = Service::deserialize(json!({"uncleanshutdown": "/"})).unwrap();
        let finding = service.judge("web", false.into(), Instant::now(), false).unwrap();
        let state = json!({"running": false, "uncleanshutdown": true});
        assert_eq!(finding.body, json!({"web": state, "service_name": "web"}));
    }
}
