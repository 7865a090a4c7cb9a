//! `hosts.*`

use anyhow::Result;
use brine_runtime::yaml::OneOrMany;
use brine_system::hosts::{Address, Hosts, Names};
use brine_system::line_file::{Line, Word};
use brine_wire::value::Value;

use crate::exec::{BlockingContext, config_option, functions};

functions! {
    /// Returns the addresses in the hosts file, each with its names and comment.
    "hosts.list_hosts"(ctx) {
        Ok(open(ctx)?.describe())
    }

    /// Returns the first address of a name, or empty text.
    "hosts.get_ip"(ctx, host: String) {
        Ok(open(ctx)?.addresses(&host).into_iter().next().unwrap_or_default())
    }

    /// Returns the names of an address.
    "hosts.get_alias"(ctx, ip: String) {
        Ok(Value::from(open(ctx)?.names(&ip)))
    }

    /// Returns whether an address has a name, or all of a list of names.
    "hosts.has_pair"(ctx, ip: String, alias: OneOrMany<String>) {
        let hosts = open(ctx)?;
        Ok(alias.0.iter().all(|name| hosts.names(&ip).contains(&name.as_str())))
    }

    /// Gives an address exactly these names, separated by spaces.
    "hosts.set_host"(ctx, ip: Address, alias: Names, comment: Option<Line>) {
        let mut hosts = open(ctx)?;
        hosts.set(&ip, &alias.0);
        if let Some(comment) = comment {
            hosts.set_comment(&ip, &comment);
        }
        hosts.save().map(|()| true)
    }

    /// Adds a name to an address.
    "hosts.add_host"(ctx, ip: Address, alias: Word) {
        let mut hosts = open(ctx)?;
        hosts.add(&ip, &alias);
        hosts.save().map(|()| true)
    }

    /// Removes a name from an address.
    "hosts.rm_host"(ctx, ip: String, alias: String) {
        let mut hosts = open(ctx)?;
        hosts.remove(&ip, &alias);
        hosts.save().map(|()| true)
    }

    /// Sets the comment of an address. Returns False if the file does not have the address.
    "hosts.set_comment"(ctx, ip: String, comment: Line) {
        let mut hosts = open(ctx)?;
        hosts.set_comment(&ip, &comment);
        hosts.save().map(|()| !hosts.names(&ip).is_empty())
    }
}

fn open(ctx: &BlockingContext) -> Result<Hosts> {
    Hosts::open(ctx, &config_option::path(ctx, "hosts.file")?)
}
