//! The `pkg.uptodate` and `pkg.group_installed` states, whose packages the repositories decide.

use anyhow::Result;
use brine_runtime::config::OneOrMany;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::packages::{Dnf, Plan, Release, Upgrade, packages};

use super::{EXTRA, refresh, report, test_outcome};
use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(UpToDate, GroupInstalled);

with_options! {
    struct UpToDate {
        #[serde(rename = "name")]
        _name: String,
        #[serde(default)]
        refresh: bool,
        pkgs: Option<Vec<String>>,
        #[serde(default)]
        dist_upgrade: bool,
        #[serde(default)]
        allow_downgrades: bool,
        #[serde(default)]
        novendorchange: bool,
        #[serde(default)]
        security: bool,
        #[serde(default)]
        bugfix: bool,
        #[serde(default)]
        minimal: bool,
        obsoletes: Option<bool>,
        #[serde(default)]
        exclude: OneOrMany<Release>,
    }
}

impl State<BlockingContext> for UpToDate {
    const NAME: &str = "pkg.uptodate";
    const HELP: &str = "Upgrades all packages, or those in `pkgs`.";
    const EXTRA: ExtraArguments = EXTRA;

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (packages, options) = (packages(context.host)?, self.options());
        refresh(context, Some(self.refresh), &options)?;
        let Self {
            dist_upgrade,
            allow_downgrades,
            novendorchange,
            security,
            bugfix,
            minimal,
            obsoletes,
            exclude,
            pkgs,
            ..
        } = self;
        let upgrade = Upgrade {
            dist_upgrade,
            allow_downgrades,
            novendorchange,
            security,
            bugfix,
            minimal,
            obsoletes,
            exclude,
        };
        let plan = Plan::of(match &pkgs {
            Some(names) => packages.upgrades_of(names, &upgrade, &options)?,
            None => packages.upgrades(&upgrade, &options)?,
        });
        if plan.is_empty() {
            return Ok(Outcome::unchanged("There is nothing to upgrade"));
        } else if context.test {
            return Ok(test_outcome(&plan, &packages.inventory()?, "upgraded"));
        }
        let action = match pkgs {
            Some(_) => packages.install_all(&plan.steps, &options)?,
            None => packages.track_changes(|| packages.upgrade(&upgrade, &options))?,
        };
        Ok(report(action, "Upgraded the packages".into()))
    }
}

with_options! {
    struct GroupInstalled {
        name: String,
        #[serde(default)]
        skip: Vec<String>,
        #[serde(default)]
        include: Vec<String>,
        #[serde(default)]
        refresh: bool,
    }
}

impl State<BlockingContext> for GroupInstalled {
    const NAME: &str = "pkg.group_installed";
    const HELP: &str = "Installs the mandatory and default packages of a group of dnf or yum, \
        without those in `skip` and with those in `include`.";
    const EXTRA: ExtraArguments = EXTRA;

    fn check(&self) -> Result<()> {
        Dnf::check_group_name(&self.name)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (dnf, packages, options) =
            (Dnf::new(context.host)?, packages(context.host)?, self.options());
        refresh(context, Some(self.refresh), &options)?;
        let group = dnf.group(&self.name, true, &options)?;
        let plan = group.plan(&*packages, &self.skip, &self.include, &options)?;
        if plan.is_empty() {
            return Ok(Outcome::unchanged(format!("The group {} is already installed", self.name)));
        } else if context.test {
            return Ok(test_outcome(&plan, &packages.inventory()?, "installed"));
        }
        plan.ensure_all_available()?;
        Ok(report(
            packages.install_all(&plan.steps, &options)?,
            format!("Installed the group {}", self.name),
        ))
    }
}
