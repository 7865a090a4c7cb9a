//! The `pkgrepo.managed` and `pkgrepo.absent` states.

mod apt;
mod arguments;
mod entry;
mod key;
mod ppa;
mod undo;

use anyhow::{Result, ensure};
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::packages::{Kind, RepoId, RepoSettings, RpmRepos};
use brine_wire::value::{Map, json};

use super::pkg::{REFRESHED, with_ignored};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};
use arguments::{Absent, Managed};

states!(Managed, Absent);

/// Whether a state is written for apt. A check does not know the host, so it goes by this.
fn is_for_apt(name: &str, ppa: Option<&str>) -> bool {
    ppa.is_some()
        || name.contains('/')
        || ["deb ", "deb-src ", "ppa:"].iter().any(|it| name.starts_with(it))
}

fn repo_id(name: &str) -> Result<RepoId> {
    ensure!(
        !name.starts_with("copr:"),
        "`copr:` is not supported; give the `baseurl` and `gpgkey`"
    );
    name.to_owned().try_into()
}

impl State<BlockingContext> for Managed {
    const NAME: &str = "pkgrepo.managed";
    const HELP: &str = "Adds a repository and its signing key. For apt, `name` is a line of a sources \
        list. Otherwise it is the repository's id, and further arguments, such as `baseurl` and \
        `gpgkey`, are its options.";
    const EXTRA: ExtraArguments =
        ExtraArguments::PassedExcept(&["basedir", "copr", "repo", "root"]);

    fn check(&self) -> Result<()> {
        self.wants_refresh()?;
        match is_for_apt(&self.name, self.ppa.as_deref()) {
            true => self.check_for_apt(),
            false => self.is_disabled().and(repo_id(&self.name).map(drop)),
        }
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let kind = Kind::of_host()?;
        if kind == Kind::Apt {
            return self.apply_to_apt(context);
        }
        let id = repo_id(&self.name)?;
        let mut arguments = vec![("enabled".into(), (self.is_disabled()? != Some(true)).into())];
        // The declared arguments are passed as they were written, since most are not for these
        // programs. A null is an absent argument.
        let is_declared = |name: &str| brine_runtime::arguments::names::<Self>().contains(&name);
        let declared = context.chunk.arguments.iter().filter(|(name, value)| {
            is_declared(name)
                && !value.is_null()
                && !["name", "enabled", "disabled"].contains(&name.as_str())
        });
        arguments.extend(declared.map(|(name, value)| (name.to_string(), value.clone())));
        arguments.extend(context.extra.iter().cloned());
        let settings = RepoSettings::new(kind, arguments)?;
        let changes = RpmRepos::new(context.host, kind)?.configure(&id, &settings, context.test)?;
        let outcome = if changes.is_empty() {
            Outcome::unchanged(format!("Package repo '{id}' already configured"))
        } else if context.test {
            Outcome::would_change(format!("Package repo '{id}' would be configured"), changes)
        } else {
            context.clear_once(REFRESHED);
            Outcome::changed(format!("Configured package repo '{id}'"), changes)
        };
        Ok(with_ignored(outcome, &settings.ignored))
    }
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "pkgrepo.absent";
    const HELP: &str = "Removes a repository. Its key stays, unless apt's is named with `keyid` or \
        `keyid_ppa`.";
    const EXTRA: ExtraArguments =
        ExtraArguments::IgnoredExcept(&["basedir", "copr", "keydir", "root"]);

    fn check(&self) -> Result<()> {
        match is_for_apt(&self.name, self.ppa.as_deref()) {
            true => self.check_for_apt(),
            false => repo_id(&self.name).map(drop),
        }
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let kind = Kind::of_host()?;
        if kind == Kind::Apt {
            return self.apply_to_apt(context);
        }
        ensure!(
            self.keyid.is_none() && !self.keyid_ppa,
            "`keyid` and `keyid_ppa` are only for apt"
        );
        let id = repo_id(&self.name)?;
        Ok(if RpmRepos::new(context.host, kind)?.remove(&id, context.test)?.is_empty() {
            Outcome::unchanged(format!("Package repo '{id}' is absent"))
        } else if context.test {
            Outcome::would_change(format!("Package repo '{id}' would be removed"), Map::new())
        } else {
            context.clear_once(REFRESHED);
            Outcome::changed(format!("Removed package repo '{id}'"), json!({"repo": &*id}))
        })
    }
}
