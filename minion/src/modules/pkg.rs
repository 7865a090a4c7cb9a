//! `pkg.*`

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::Rest;
use brine_sls::data;
use brine_system::download::download;
use brine_system::packages::{
    ActionResult, InstallStatus, Inventory, Options, PackageItem, PackageManager, PackageName,
    PackageSpec, Plan, Release, VersionSpec, packages,
};
use brine_wire::value::{Map, Value, json};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Installs or upgrades packages, and returns the old and new version of all that changed.
    "pkg.install"(
        ctx,
        name: Option<String>,
        #[serde(default)] refresh: bool,
        fromrepo: Option<Release>,
        #[serde(default)] skip_verify: bool,
        version: Option<String>,
        pkgs: Option<Vec<PackageItem>>,
        sources: Option<Vec<PackageItem>>,
        install_recommends: Option<bool>,
        #[serde(default)] force_conf_new: bool,
        #[serde(default)] reinstall: bool,
        #[serde(default)] cache_valid_time: u64,
    ) {
        let specs =
            PackageSpec::all(name.as_deref(), version.as_deref(), pkgs.as_deref(), sources.as_deref())?;
        let hold = false;
        let options =
            Options { fromrepo, skip_verify, install_recommends, force_conf_new, reinstall, hold };
        install(ctx, specs, &options, refresh.then_some(cache_valid_time))
    }

    /// Removes packages, and keeps their configuration files.
    "pkg.remove"(ctx, name: Option<String>, pkgs: Option<Vec<PackageName>>) {
        uninstall(ctx, named(name, pkgs)?, false)
    }

    /// Removes packages and their configuration files.
    "pkg.purge"(ctx, name: Option<String>, pkgs: Option<Vec<PackageName>>) {
        uninstall(ctx, named(name, pkgs)?, true)
    }

    /// Upgrades all packages. With `dist_upgrade=True` it may also add and remove some.
    "pkg.upgrade"(
        ctx,
        refresh: Option<bool>,
        #[serde(default)] dist_upgrade: bool,
        #[serde(default)] force_conf_new: bool,
        #[serde(default)] cache_valid_time: u64,
    ) {
        let packages = packages(ctx)?;
        refresh_lists(&*packages, refresh.unwrap_or(true).then_some(cache_valid_time))?;
        let options = Options { force_conf_new, ..Options::default() };
        changes(packages.track_changes(|| packages.upgrade(dist_upgrade, &options))?)
    }

    /// Fetches the lists of packages, unless they are less than `cache_valid_time` seconds old.
    "pkg.refresh_db"(ctx, #[serde(default)] cache_valid_time: u64) {
        Ok(packages(ctx)?.refresh(Duration::from_secs(cache_valid_time))?.sources)
    }

    /// Returns the version of each installed package, or with `removed=True` of each removed
    /// package whose configuration files remain.
    "pkg.list_pkgs"(ctx, #[serde(default)] versions_as_list: bool, #[serde(default)] removed: bool) {
        let presence = if removed { InstallStatus::ConfigFiles } else { InstallStatus::Installed };
        let all = packages(ctx)?.inventory()?.0.into_iter();
        let listed = all.filter(|(_, it)| it.install_status == presence).map(|(name, it)| {
            (name, if versions_as_list { json!([it.version]) } else { json!(it.version) })
        });
        Ok(Map::from_iter(listed))
    }

    /// Returns the installed version of a package, or an empty string. Several names give a map.
    "pkg.version"(ctx, args: Rest) {
        let packages = packages(ctx)?;
        let inventory = packages.inventory()?;
        Ok(map_names(&names(&args, &*packages, &inventory)?, |name| inventory.version(name)))
    }

    /// Returns the version that would be installed, or an empty string if it already is. Refreshes
    /// the package lists first, unless `refresh=False`.
    "pkg.latest_version"(
        ctx,
        args: Rest,
        refresh: Option<bool>,
        fromrepo: Option<Release>,
        #[serde(default)] show_installed: bool,
        #[serde(default)] cache_valid_time: u64,
    ) {
        let packages = packages(ctx)?;
        let names = names(&args, &*packages, &packages.inventory()?)?;
        refresh_lists(&*packages, refresh.unwrap_or(true).then_some(cache_valid_time))?;
        let plain = Vec::from_iter(names.iter().map(|(_, name)| &**name));
        let candidates = packages.candidates(&plain, fromrepo.as_ref())?;
        let inventory = packages.inventory()?;
        Ok(map_names(&names, |name| {
            let candidate = candidates.get(name)?;
            let latest = candidate.preferred.as_deref()?;
            let installed = inventory.version(&candidate.name).filter(|_| !show_installed);
            installed.is_none_or(|installed| packages.compare(installed, latest).is_lt()).then_some(latest)
        }))
    }

    /// Returns -1, 0 or 1 if the first version is older than, equal to or newer than the second.
    "pkg.version_cmp"(ctx, pkg1: String, pkg2: String, #[serde(default)] ignore_epoch: bool) {
        let [one, other] = [&pkg1, &pkg2].map(|version| match version.split_once(':') {
            Some((_, rest)) if ignore_epoch => rest,
            _ => version,
        });
        Ok(packages(ctx)?.compare(one, other) as i8)
    }
}

/// Refreshes the package lists if they are older than `max_age` seconds. `None` skips the refresh.
fn refresh_lists(packages: &dyn PackageManager, max_age: Option<u64>) -> Result<()> {
    max_age.map_or(Ok(()), |seconds| packages.refresh(Duration::from_secs(seconds)).map(drop))
}

fn install(
    ctx: &BlockingContext,
    specs: Vec<PackageSpec>,
    options: &Options,
    max_age: Option<u64>,
) -> Result<Map> {
    let packages = packages(ctx)?;
    let inventory = packages.inventory()?;
    let mut specs = packages.canonical_specs(specs, &inventory)?;
    for spec in specs.iter_mut().filter(|spec| matches!(spec.version, VersionSpec::Any)) {
        spec.version = VersionSpec::Latest;
    }
    let system = (&*packages, &inventory);
    let fetch = |url: &str, file: &_| download(ctx, url, file);
    let plan =
        Plan::new(&mut specs, system, options, &fetch, || refresh_lists(&*packages, max_age))?;
    plan.ensure_all_available()?;
    if plan.steps.is_empty() {
        return Ok(Map::new());
    }
    changes(packages.install_all(&plan.steps, options)?)
}

fn uninstall(ctx: &BlockingContext, names: Vec<PackageName>, purge: bool) -> Result<Map> {
    let packages = packages(ctx)?;
    let inventory = packages.inventory()?;
    let names = names.into_iter().map(|name| packages.canonical(name, &inventory));
    match &inventory.removable(names.collect::<Result<_>>()?, purge)[..] {
        [] => Ok(Map::new()),
        names => changes(packages.uninstall(names, purge)?),
    }
}

fn changes(ActionResult { changes, result }: ActionResult) -> Result<Map> {
    match result {
        Err(error) if !changes.is_empty() => {
            Err(error.context(format!("it failed after these changes: {}", json!(changes))))
        }
        ended => ended.map(|()| changes),
    }
}

/// Returns the packages in `name`, which may be comma-separated, or in `pkgs`.
fn named(name: Option<String>, pkgs: Option<Vec<PackageName>>) -> Result<Vec<PackageName>> {
    let Some(name) = name else { return pkgs.context("one of `name` and `pkgs` is needed") };
    ensure!(pkgs.is_none(), "only one of `name` and `pkgs` can be given");
    name.split(',').map(|name| name.to_owned().try_into()).collect()
}

/// A package name as given, and in canonical form.
type RequestedName = (String, PackageName);

fn names(
    args: &Rest,
    packages: &dyn PackageManager,
    inventory: &Inventory,
) -> Result<Vec<RequestedName>> {
    let resolve =
        |name: String| Ok((name.clone(), packages.canonical(name.try_into()?, inventory)?));
    args.0.iter().map(data::text).map(resolve).collect()
}

fn map_names<'a>(names: &[RequestedName], lookup: impl Fn(&str) -> Option<&'a str>) -> Value {
    let lookup = |name: &PackageName| Value::from(lookup(name).unwrap_or_default());
    match names {
        [] => "".into(),
        [(_, only)] => lookup(only),
        _ => names.iter().map(|(given, name)| (given.clone(), lookup(name))).collect(),
    }
}
