//! The `host` states, which edit the hosts file.

use anyhow::Result;
use brine_runtime::yaml::OneOrMany;
use brine_states::{Outcome, State};
use brine_system::hosts::{Address, Hosts, Names};
use brine_system::line_file::{Line, Word};
use brine_wire::value::json;
use serde::Deserialize;

use super::outcome::change;
use crate::exec::{BlockingContext, config_option};
use crate::states::table::{Context, states};

states!(Present, Absent, Only);

#[derive(Deserialize)]
struct Present {
    name: Word,
    ip: OneOrMany<Address>,
    comment: Option<Line>,
    #[serde(default)]
    clean: bool,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "host.present";
    const HELP: &str = "Gives addresses a name in the hosts file. With `clean`, it removes the name \
        from all others.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, ip: OneOrMany(addresses), comment, clean } = self;
        let (mut hosts, mut changes, mut warnings) = (open(context)?, json!({}), Vec::new());
        let comment = comment.filter(|comment| !comment.is_empty());
        for address in &addresses {
            if hosts.add(address, &name) {
                changes["added"][&**address] = json!([&*name]);
            }
            if let Some(comment) = comment.as_ref().filter(|it| hosts.set_comment(address, it)) {
                changes["comment_added"][&**address] = json!([&**comment]);
            }
        }
        for other in hosts.addresses(&name) {
            if addresses.iter().any(|address| **address == other) {
                continue;
            } else if clean {
                hosts.remove(&other, &name);
                changes["removed"][other.as_str()] = json!([&*name]);
            } else {
                warnings.push(format!(
                    "{name} is also a name of {other}. Add that to `ip`, or set `clean`."
                ));
            }
        }
        let subject = subject(&name, &addresses.iter().map(Address::to_string).collect::<Vec<_>>());
        let outcome = match changes == json!({}) {
            true => Outcome::unchanged(format!("{subject} already present")),
            false => change(context, &subject, "set", &|| hosts.save().map(|()| json!({})))?,
        };
        Ok(Outcome { warnings, ..outcome.with_changes(changes) })
    }
}

#[derive(Deserialize)]
struct Absent {
    name: Word,
    ip: OneOrMany<String>,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "host.absent";
    const HELP: &str = "Removes a name from addresses in the hosts file.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, ip: OneOrMany(mut addresses) } = self;
        let (mut hosts, subject) = (open(context)?, subject(&name, &addresses));
        addresses.retain(|address| hosts.remove(address, &name));
        if addresses.is_empty() {
            return Ok(Outcome::unchanged(format!("{subject} already absent")));
        }
        change(context, &subject, "removed", &|| hosts.save().map(|()| json!({"host": &*name})))
    }
}

#[derive(Deserialize)]
struct Only {
    name: Address,
    hostnames: OneOrMany<Names>,
}

impl State<BlockingContext> for Only {
    const NAME: &str = "host.only";
    const HELP: &str = "Gives the address `name` exactly these names in the hosts file.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (address, mut hosts) = (&*self.name, open(context)?);
        let old = hosts.names(address).join(" ");
        hosts.set(&self.name, &Vec::from_iter(self.hostnames.0.into_iter().flat_map(|it| it.0)));
        let new = hosts.names(address).join(" ");
        if old == new {
            return Ok(Outcome::unchanged(format!(
                "IP address {address} already set to \"{new}\""
            )));
        }
        let done = format!("changed from \"{old}\" to \"{new}\"");
        change(context, &format!("IP address {address}"), &done, &|| {
            hosts.save().map(|()| json!({address: {"old": old, "new": new}}))
        })
    }
}

fn open(context: &Context<'_>) -> Result<Hosts> {
    Hosts::open(context.host, &config_option::path(context.host, "hosts.file")?)
}

fn subject(name: &str, addresses: &[String]) -> String {
    format!("Host {name} ({})", addresses.join(", "))
}
