//! Step-by-step connection checks against one master, for `doctor`.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_transport::{Address, LinkError};
use brine_wire::link::sign_on::SignOnError;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Connector, SessionError};

/// The outcome of one check.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) check: String,
    pub(crate) ok: bool,
    pub(crate) found: String,
    /// How to fix a failed check.
    #[serde(rename = "mend")]
    pub(crate) advice: Option<String>,
}

impl Finding {
    pub(crate) fn ok(check: &str, found: impl Display) -> Self {
        Self { check: check.into(), ok: true, found: found.to_string(), advice: None }
    }

    pub(crate) fn failed(check: &str, found: impl Display, advice: &str) -> Self {
        Self { ok: false, advice: Some(advice.into()), ..Self::ok(check, found) }
    }

    /// Builds a failure from an error message that ends with its own advice, after a semicolon.
    pub(crate) fn from_error(check: &str, error: &str) -> Self {
        let (found, advice) = error.split_once("; ").unwrap_or((error, "see the daemon's log"));
        Self::failed(check, found, advice)
    }
}

/// Runs the checks, stopping at the first failure. `time_limit` applies to each step.
pub(crate) async fn diagnose(
    address: &Address,
    connector: &Connector,
    time_limit: Duration,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(failure) = run_checks(address, connector, time_limit, &mut findings).await {
        findings.push(failure);
    }
    findings
}

async fn run_checks(
    address: &Address,
    connector: &Connector,
    time_limit: Duration,
    passed: &mut Vec<Finding>,
) -> Result<(), Finding> {
    let resolved = timeout(time_limit, address.resolve()).await;
    let resolved = resolved.unwrap_or(Err(LinkError::Unresolved("no answer in time".into())));
    let resolved = resolved.map_err(|why| {
        Finding::failed(
            "name",
            why,
            "correct the setting `master`, or this host's DNS or /etc/hosts",
        )
    })?;
    let hosts = Vec::from_iter(resolved.iter().map(|at| at.ip().to_string()));
    passed.push(Finding::ok("name", format!("it resolves to {}", hosts.join(", "))));

    let dialled = timeout(time_limit, brine_transport::dial(address)).await;
    dialled.unwrap_or(Err(LinkError::TimedOut)).map_err(|why| {
        let advice = match why {
            LinkError::TimedOut => {
                "check that the host is up, and that no firewall drops this port"
            }
            _ => {
                "start brine-master there, and compare its interface and ret_port with this address"
            }
        };
        Finding::failed("port", why, advice)
    })?;
    passed.push(Finding::ok("port", "it accepts connections"));

    let (mut is_trusted, mut is_unaccepted) = (false, false);
    let trusted = |_: &_| {
        is_trusted = true;
        Ok(())
    };
    let unaccepted = |why: String| {
        is_unaccepted = true;
        Err(anyhow!(why))
    };
    let link = timeout(time_limit, connector.try_sign_on(address, trusted, unaccepted)).await;
    let link = link.unwrap_or_else(|_| Err(LinkError::TimedOut.into()));
    if let Err(error) = &link {
        let why = format!("{error:#}");
        match error {
            SessionError::Link(LinkError::Untrusted(_)) => {
                let advice = "compare it with `brine-key -f master.pub` on the master first";
                return Err(Finding::failed("key", why, advice));
            }
            SessionError::Link(LinkError::SignOn(SignOnError::NotReady)) => {
                return Err(Finding::failed("sign-on", why, "run there: brine-run status"));
            }
            _ if is_unaccepted => return Err(Finding::from_error("key", &why)),
            _ if !is_trusted => {
                let advice = "check that brine-master is what listens on this port, and that it is not \
                              frozen; a salt-master cannot be joined";
                return Err(Finding::failed("sign-on", why, advice));
            }
            _ => return Err(Finding::failed("sign-on", why, "see the master's log")),
        }
    }
    let fingerprint = &connector.fingerprint[..11];
    passed.push(Finding::ok("key", format!("its key is trusted, and it accepts {fingerprint}...")));
    passed.extend(
        link.map(|(it, _)| Finding::ok("sign-on", format!("it is master {}", it.master.member))),
    );
    Ok(())
}
