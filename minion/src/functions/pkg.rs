//! `pkg.*`

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_common::arguments::Rest;
use brine_common::data;
use brine_wire::value::{Map, Value, json};

use super::Work;
use super::tasks::tasks;
use crate::system::download::download;
use crate::system::packages::{
    Effect, Inventory, Listed, Options, PackageName, Packages, Plan, Presence, Release, Version,
    Wish, packages,
};

tasks! {
    /// Installs or upgrades packages, and answers with the old and new version of all that changed.
    "pkg.install"(
        work,
        name: Option<String>,
        #[serde(default)] refresh: bool,
        fromrepo: Option<Release>,
        #[serde(default)] skip_verify: bool,
        version: Option<String>,
        pkgs: Option<Vec<Listed>>,
        sources: Option<Vec<Listed>>,
        install_recommends: Option<bool>,
        #[serde(default)] force_conf_new: bool,
        #[serde(default)] reinstall: bool,
        #[serde(default)] cache_valid_time: u64,
    ) {
        let wishes =
            Wish::all(name.as_deref(), version.as_deref(), pkgs.as_deref(), sources.as_deref())?;
        let hold = false;
        let options =
            Options { fromrepo, skip_verify, install_recommends, force_conf_new, reinstall, hold };
        install(work, wishes, &options, refresh.then_some(cache_valid_time))
    }

    /// Removes packages, and leaves their settings.
    "pkg.remove"(work, name: Option<String>, pkgs: Option<Vec<PackageName>>) {
        uninstall(work, named(name, pkgs)?, false)
    }

    /// Removes packages with their settings.
    "pkg.purge"(work, name: Option<String>, pkgs: Option<Vec<PackageName>>) {
        uninstall(work, named(name, pkgs)?, true)
    }

    /// Upgrades all packages. With `dist_upgrade=True` it may also add and remove some.
    "pkg.upgrade"(
        work,
        refresh: Option<bool>,
        #[serde(default)] dist_upgrade: bool,
        #[serde(default)] force_conf_new: bool,
        #[serde(default)] cache_valid_time: u64,
    ) {
        let packages = packages(work)?;
        freshen(&*packages, refresh.unwrap_or(true).then_some(cache_valid_time))?;
        let options = Options { force_conf_new, ..Options::default() };
        changes(packages.effect(|| packages.upgrade(dist_upgrade, &options))?)
    }

    /// Fetches the lists of packages, unless they are less than `cache_valid_time` seconds old.
    "pkg.refresh_db"(work, #[serde(default)] cache_valid_time: u64) {
        Ok(packages(work)?.refresh(Duration::from_secs(cache_valid_time))?.sources)
    }

    /// Answers with the version of each installed package, or with `removed=True` of each that has
    /// left its settings.
    "pkg.list_pkgs"(work, #[serde(default)] versions_as_list: bool, #[serde(default)] removed: bool) {
        let presence = if removed { Presence::Residue } else { Presence::Installed };
        let all = packages(work)?.inventory()?.0.into_iter();
        let listed = all.filter(|(_, it)| it.presence == presence).map(|(name, it)| {
            (name, if versions_as_list { json!([it.version]) } else { json!(it.version) })
        });
        Ok(Map::from_iter(listed))
    }

    /// Answers with the installed version of a package, or empty text. Several names give a map.
    "pkg.version"(work, args: Rest) {
        let packages = packages(work)?;
        let inventory = packages.inventory()?;
        Ok(answer_each(&names(&args, &*packages, &inventory)?, |name| inventory.version(name)))
    }

    /// Answers with the version that an installation would bring, or empty text if that is the
    /// installed one. It fetches the lists first, unless `refresh=False`.
    "pkg.latest_version"(
        work,
        args: Rest,
        refresh: Option<bool>,
        fromrepo: Option<Release>,
        #[serde(default)] show_installed: bool,
        #[serde(default)] cache_valid_time: u64,
    ) {
        let packages = packages(work)?;
        let names = names(&args, &*packages, &packages.inventory()?)?;
        freshen(&*packages, refresh.unwrap_or(true).then_some(cache_valid_time))?;
        let plain = Vec::from_iter(names.iter().map(|(_, name)| &**name));
        let offers = packages.offers(&plain, fromrepo.as_ref())?;
        let inventory = packages.inventory()?;
        Ok(answer_each(&names, |name| {
            let offer = offers.get(name)?;
            let latest = offer.candidate.as_deref()?;
            let had = inventory.version(&offer.name).filter(|_| !show_installed);
            had.is_none_or(|had| packages.compare(had, latest).is_lt()).then_some(latest)
        }))
    }

    /// Answers -1, 0 or 1, as the first version is older than the second, the same or newer.
    "pkg.version_cmp"(work, pkg1: String, pkg2: String, #[serde(default)] ignore_epoch: bool) {
        let [one, other] = [&pkg1, &pkg2].map(|version| match version.split_once(':') {
            Some((_, rest)) if ignore_epoch => rest,
            _ => version,
        });
        Ok(packages(work)?.compare(one, other) as i8)
    }
}

/// `valid` is how many seconds old the lists may be. Without it they are not fetched.
fn freshen(packages: &dyn Packages, valid: Option<u64>) -> Result<()> {
    valid.map_or(Ok(()), |seconds| packages.refresh(Duration::from_secs(seconds)).map(drop))
}

fn install(work: &Work, wishes: Vec<Wish>, options: &Options, valid: Option<u64>) -> Result<Map> {
    let packages = packages(work)?;
    let inventory = packages.inventory()?;
    let mut wishes = packages.canonical_wishes(wishes, &inventory)?;
    for wish in wishes.iter_mut().filter(|wish| matches!(wish.version, Version::Any)) {
        wish.version = Version::Latest;
    }
    let host = (&*packages, &inventory);
    let fetch = |url: &str, file: &_| download(work, url, file);
    let plan = Plan::new(&mut wishes, host, options, &fetch, || freshen(&*packages, valid))?;
    plan.ensure_whole()?;
    if plan.steps.is_empty() {
        return Ok(Map::new());
    }
    changes(packages.install_all(&plan.steps, options)?)
}

fn uninstall(work: &Work, names: Vec<PackageName>, purge: bool) -> Result<Map> {
    let packages = packages(work)?;
    let inventory = packages.inventory()?;
    let names = names.into_iter().map(|name| packages.canonical(name, &inventory));
    match &inventory.removable(names.collect::<Result<_>>()?, purge)[..] {
        [] => Ok(Map::new()),
        names => changes(packages.uninstall(names, purge)?),
    }
}

fn changes(Effect { changes, ended }: Effect) -> Result<Map> {
    match ended {
        Err(error) if !changes.is_empty() => {
            Err(error.context(format!("it failed after these changes: {}", json!(changes))))
        }
        ended => ended.map(|()| changes),
    }
}

/// `name` may be several names with commas.
fn named(name: Option<String>, pkgs: Option<Vec<PackageName>>) -> Result<Vec<PackageName>> {
    let Some(name) = name else { return pkgs.context("one of `name` and `pkgs` is needed") };
    ensure!(pkgs.is_none(), "only one of `name` and `pkgs` can be given");
    name.split(',').map(|name| name.to_owned().try_into()).collect()
}

/// A name as it was given, and as the inventory has it.
type Asked = (String, PackageName);

fn names(args: &Rest, packages: &dyn Packages, inventory: &Inventory) -> Result<Vec<Asked>> {
    let asked = |name: String| Ok((name.clone(), packages.canonical(name.try_into()?, inventory)?));
    args.0.iter().map(data::text).map(asked).collect()
}

fn answer_each<'a>(names: &[Asked], answer: impl Fn(&str) -> Option<&'a str>) -> Value {
    let answer = |name: &PackageName| Value::from(answer(name).unwrap_or_default());
    match names {
        [] => "".into(),
        [(_, only)] => answer(only),
        _ => names.iter().map(|(given, name)| (given.clone(), answer(name))).collect(),
    }
}
