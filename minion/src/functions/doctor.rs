//! `doctor`: what stands between this minion and its masters, and how to mend it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_common::transport::Address;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use serde::{Deserialize, Serialize};

use super::{Host, HostFunction, Process, Return};
use crate::config::Config;
use crate::link::{Caller, examine};
use crate::sources::Stop;

pub(super) const FUNCTIONS: &[HostFunction] = &[HostFunction::of::<Doctor>()];

pub(crate) const DOCTOR: &str = "doctor";

/// How long each step may take when the doctor is a job.
const PATIENCE: Duration = Duration::from_secs(2);

/// An event that has waited this many seconds for a master is stuck.
const STUCK: u64 = 10;

#[derive(Deserialize)]
struct Doctor {}

/// The outcome of one check.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) check: String,
    pub(crate) ok: bool,
    pub(crate) found: String,
    /// What to do, if it has failed.
    pub(crate) mend: Option<String>,
}

impl Finding {
    pub(crate) fn ok(check: &str, found: impl Display) -> Self {
        Self { check: check.into(), ok: true, found: found.to_string(), mend: None }
    }

    pub(crate) fn failed(check: &str, found: impl Display, mend: &str) -> Self {
        Self { ok: false, mend: Some(mend.into()), ..Self::ok(check, found) }
    }

    /// For an error that ends with its own advice, after a semicolon.
    pub(crate) fn advised(check: &str, error: &str) -> Self {
        let (found, mend) = error.split_once("; ").unwrap_or((error, "see the service's log"));
        Self::failed(check, found, mend)
    }
}

impl Function<Host, Return> for Doctor {
    const NAME: &str = DOCTOR;
    const HELP: &str = "Checks the service and its sources, and the name, port, key, sign-on and \
        outbox for each master. It says how to mend what is wrong, and then fails.";

    async fn run(self, host: Host) -> Result<Return> {
        let (patience, is_local) = match host.process {
            Process::OneShot { timeout, local } => (timeout, local),
            Process::Service(_) => (PATIENCE, false),
        };
        let config = host.config.clone();
        let call = Arc::new(Call { function: "status.masters".into(), ..Call::default() });
        let answer = host.ask_service_for(call.clone()).await?;
        let is_running = answer.is_some() || matches!(host.process, Process::Service(_));
        let status = match answer {
            Some(answer) => answer,
            None => super::run(Call::clone(&call), host).await,
        };

        let mut own = vec![match is_running {
            true if crate::service::is_leaving(&config.paths.data) => Finding::failed(
                "service",
                "brine-minion was stopped, and is finishing its jobs with its old settings",
                "wait for those that `brine-call saltutil.running` shows",
            ),
            true => Finding::ok("service", "brine-minion is running"),
            false => Finding::failed(
                "service",
                "brine-minion is not running, so this host takes no jobs",
                "start it, as with: systemctl start brine-minion",
            ),
        }];
        if status.retcode != 0 {
            let why = status.value.as_str().unwrap_or_default().trim_start_matches("ERROR: ");
            own.push(Finding::failed("outbox", why, "see to the disk and the owner of cachedir"));
        }
        let caller = Caller::new(&config, None);
        own.extend(caller.as_ref().err().map(|why| Finding::advised("key", &format!("{why:#}"))));

        let mut masters = Vec::new();
        if let (Ok(caller), false) = (caller, is_local) {
            let examinations = Vec::from_iter(config.masters.addresses.iter().cloned().map(|at| {
                let caller = caller.clone();
                tokio::spawn(async move { (examine(&at, &caller, patience).await, at) })
            }));
            for examination in examinations {
                let (mut findings, address) = examination.await?;
                if status.retcode == 0 {
                    judge_status(&address, &status.value, &mut findings);
                }
                masters.push((format!("master {address}"), findings));
            }
        }
        // The service has read them already, if it has a master to tell.
        if !masters.iter().flat_map(|(_, all)| all).any(|it| it.check.starts_with("source")) {
            let config = config.clone();
            own.extend(blocking(move || read_sources(&config)).await);
        }

        let all =
            Vec::from_iter([(format!("minion {}", config.id), own)].into_iter().chain(masters));
        let is_well = all.iter().flat_map(|(_, findings)| findings).all(|finding| finding.ok);
        let value =
            Map::from_iter(all.into_iter().map(|(whose, findings)| (whose, json!(findings))));
        Ok(Return { value: value.into(), retcode: (!is_well).into() })
    }
}

/// Adds what `status.masters` says of one master to what was found on the way to it.
fn judge_status(address: &Address, status: &Value, findings: &mut Vec<Finding>) {
    let is_reached = findings.iter().all(|finding| finding.ok);
    let Some(link) = status.get(&address.to_string()) else {
        let found = "the service was started before the settings named this master";
        return findings.push(Finding::failed("session", found, "restart brine-minion"));
    };
    findings.extend(match link["state"].as_str() {
        Some("connected") => Some(Finding::ok("session", format!("up for {} s", link["age"]))),
        Some("standby") => Some(Finding::ok("session", "another master is in use, under failover")),
        Some("connecting") if is_reached => {
            let why = link["error"].as_str().unwrap_or("it is signing on");
            let advice = "it tries again by itself; if this lasts, see its log";
            Some(Finding::failed("session", format!("the service has none: {why}"), advice))
        }
        _ => None,
    });

    let (events, oldest) = (&link["backlog"]["events"], link["backlog"]["oldest"].as_u64());
    let found = format!("{events} events wait, the oldest for {} s", oldest.unwrap_or(0));
    findings.push(match (link["connected"] == true, is_reached) {
        _ if *events == 0 => Finding::ok("outbox", "no event waits"),
        (true, _) if oldest < Some(STUCK) => Finding::ok("outbox", found),
        (true, _) => Finding::failed("outbox", found, "run there: brine-run status"),
        (false, true) => {
            Finding::failed("outbox", found, "the service sends them once it has a session")
        }
        (false, false) => {
            Finding::failed("outbox", found, "they are sent once the master is reached")
        }
    });

    let inventories = link["inventories"].as_object().into_iter().flatten();
    findings.extend(inventories.filter_map(|(rtype, inventory)| {
        let check = format!("source {rtype}");
        Some(match (inventory["error"].as_str(), inventory["count"].as_u64()) {
            (Some(why), _) => Finding::failed(&check, why, MEND_SOURCE),
            _ if rtype == "minion" => return None,
            (None, Some(count)) => Finding::ok(&check, format!("{count} are registered")),
            (None, None) => Finding::ok(&check, "it is being read or registered"),
        })
    }));
}

const MEND_SOURCE: &str = "correct that, and run: brine-call saltutil.refresh_resources";

fn read_sources(config: &Config) -> Vec<Finding> {
    let sources = config.sources.get();
    let findings = sources.iter().map(|(rtype, source)| {
        let (check, mut count) = (format!("source {rtype}"), 0_u64);
        let read = source.read(&config.id, &mut |record, _| {
            count += 1;
            record.check(&mut Vec::new()).map_err(Stop::Record)
        });
        match read {
            Ok(()) => Finding::ok(&check, format!("{source} gives {count} records")),
            Err(why) => Finding::failed(&check, why, MEND_SOURCE),
        }
    });
    findings.collect()
}
