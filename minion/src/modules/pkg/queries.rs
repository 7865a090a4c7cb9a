//! The `pkg.*` functions that describe packages.

use anyhow::{Result, ensure};
use brine_runtime::arguments::{Keywords, Rest};
use brine_sls::data;
use brine_system::packages::{
    InstallStatus, Inventory, Kind, Options, PackageManager, PackageName, Release, Upgrade,
    packages, query,
};
use brine_wire::value::{Map, Value, json};

use super::{options, refresh_lists};
use crate::exec::{BlockingContext, functions};

functions! {
    /// Returns the version of each installed package, or with `removed=True` of each removed
    /// package whose configuration files remain.
    "pkg.list_pkgs"(ctx, #[serde(default)] versions_as_list: bool, #[serde(default)] removed: bool) {
        let presence = if removed { InstallStatus::ConfigFiles } else { InstallStatus::Installed };
        let all = packages(ctx)?.inventory()?.0.into_iter();
        let listed = all.filter(|(_, it)| it.install_status == presence);
        Ok(Map::from_iter(listed.map(|(name, it)| (name, shown(&it.versions, versions_as_list)))))
    }

    /// Returns the installed version of a package, or an empty string. Several names, or a glob,
    /// give a map.
    "pkg.version"(ctx, args: Rest, #[serde(default)] versions_as_list: bool) {
        let packages = packages(ctx)?;
        let inventory = packages.inventory()?;
        let (words, names) = (words(&args), installed_names(&args, &*packages, &inventory)?);
        let lookup = |name: &str| shown(inventory.versions(name), versions_as_list);
        Ok(match words.iter().any(|word| word.contains('*')) {
            true => names.iter().map(|(given, name)| (given.clone(), lookup(name))).collect(),
            false => map_names(&names, &lookup),
        })
    }

    /// Returns the version that would be installed, or an empty string if it already is. Refreshes
    /// the package lists first, unless `refresh=False`.
    "pkg.latest_version"(
        ctx,
        args: Rest,
        refresh: Option<bool>,
        fromrepo: Option<Release>,
        #[serde(default)] show_installed: bool,
        kwargs: Keywords,
    ) {
        let options = Options { fromrepo, ..options(ctx, kwargs)? };
        latest(ctx, words(&args), refresh, show_installed, &options)
    }

    /// The older name of `pkg.latest_version`.
    "pkg.available_version"(ctx, args: Rest, refresh: Option<bool>, fromrepo: Option<Release>, kwargs: Keywords) {
        latest(ctx, words(&args), refresh, false, &Options { fromrepo, ..options(ctx, kwargs)? })
    }

    /// Returns whether the repositories have a newer version of a package.
    "pkg.upgrade_available"(ctx, name: String, refresh: Option<bool>, kwargs: Keywords) {
        Ok(latest(ctx, vec![name], refresh, false, &options(ctx, kwargs)?)? != "")
    }

    /// Returns the new version of each package that an upgrade would install. Refreshes the package
    /// lists first, unless `refresh=False`.
    "pkg.list_upgrades"(ctx, refresh: Option<bool>, dist_upgrade: Option<bool>, fromrepo: Option<Release>, kwargs: Keywords) {
        let (packages, options) = (packages(ctx)?, Options { fromrepo, ..options(ctx, kwargs)? });
        refresh_lists(&*packages, refresh.unwrap_or(true), &options)?;
        let upgrade = Upgrade { dist_upgrade: dist_upgrade.unwrap_or(true), ..Upgrade::default() };
        let steps = packages.upgrades(&upgrade, &options)?.into_iter();
        Ok(Value::from_iter(steps.map(|step| (step.name.to_string(), step.version))))
    }

    /// Returns the versions of packages that the repositories have, newest first.
    "pkg.list_repo_pkgs"(ctx, args: Rest, fromrepo: Option<Release>, kwargs: Keywords) {
        ensure!(!args.0.is_empty(), "name the packages");
        let (packages, options) = (packages(ctx)?, Options { fromrepo, ..options(ctx, kwargs)? });
        let names = names(words(&args), &*packages, &packages.inventory()?)?;
        let names = Vec::from_iter(names.iter().map(|(_, name)| &**name));
        let mut all = Map::new();
        for (name, candidate) in packages.candidates(&names, &options)? {
            let mut versions = Vec::from_iter(candidate.versions.into_iter().map(|it| it.version));
            versions.sort_by(|one, other| packages.compare(other, one));
            all.insert(name, versions.into());
        }
        Ok(all)
    }

    /// Returns -1, 0 or 1 if the first version is older than, equal to or newer than the second.
    "pkg.version_cmp"(ctx, pkg1: String, pkg2: String, #[serde(default)] ignore_epoch: bool) {
        let [one, other] = [&pkg1, &pkg2].map(|version| match version.split_once(':') {
            Some((_, rest)) if ignore_epoch => rest,
            _ => version,
        });
        Ok(packages(ctx)?.compare(one, other) as i8)
    }

    /// Returns a package's name without its architecture, unless that is foreign.
    "pkg.normalize_name"(ctx, name: PackageName) {
        Ok(packages(ctx)?.canonical(name, &Inventory::default())?.to_string())
    }

    /// Lists the names of the held packages.
    "pkg.list_holds"(ctx) { Ok(Value::from(packages(ctx)?.inventory()?.held())) }

    /// Describes the named installed packages, or all. One that is not installed is an error, unless
    /// `failhard=False`.
    "pkg.info_installed"(ctx, args: Rest, failhard: Option<bool>) {
        let packages = packages(ctx)?;
        let inventory = packages.inventory()?;
        let args = if args.0.is_empty() { Rest(vec![Value::from("*").into()]) } else { args };
        let all = installed_names(&args, &*packages, &inventory)?;
        let mut names = Vec::new();
        for (_, name) in &all {
            let is_installed = inventory.version(name).is_some();
            let is_known = inventory.0.contains_key(&**name);
            ensure!(is_known || failhard == Some(false), "{name} is not installed");
            names.extend(is_installed.then_some(&**name));
        }
        query::details(ctx, packages.kind(), &names)
    }

    /// Returns the package that installed a file, or an empty string. Several paths give a map.
    "pkg.owner"(ctx, args: Rest) {
        let kind = Kind::of_host()?;
        let owner = |path: &String| Ok((path.clone(), query::owner(ctx, kind, path)?));
        let owners = words(&args).iter().map(owner).collect::<Result<Vec<_>>>()?;
        Ok(match &owners[..] {
            [] => Value::from(""),
            [(_, only)] => only.as_str().into(),
            _ => owners.into_iter().collect(),
        })
    }

    /// Returns the `files` of installed packages, and `errors` for the others.
    "pkg.file_list"(ctx, args: Rest) {
        ensure!(!args.0.is_empty(), "name the packages");
        let packages = packages(ctx)?;
        let inventory = packages.inventory()?;
        let (mut errors, mut files) = (Vec::new(), Vec::new());
        for (given, name) in installed_names(&args, &*packages, &inventory)? {
            match inventory.version(&name) {
                Some(_) => files.extend(query::files(ctx, packages.kind(), &name)?),
                None => errors.push(format!("{given} is not installed")),
            }
        }
        Ok(json!({"errors": errors, "files": files}))
    }

    /// Describes the package files in the package manager's cache, by name and version.
    "pkg.list_downloaded"(ctx) {
        let mut all = Map::new();
        for download in query::downloads(&*packages(ctx)?) {
            all.entry(&download.name).or_insert(json!({}))[download.version.as_str()] = download.describe()?;
        }
        Ok(all)
    }
}

fn shown(versions: &[String], as_list: bool) -> Value {
    if as_list { versions.into() } else { versions.join(",").into() }
}

fn latest(
    ctx: &BlockingContext,
    words: Vec<String>,
    refresh: Option<bool>,
    show_installed: bool,
    options: &Options,
) -> Result<Value> {
    let packages = packages(ctx)?;
    let inventory = packages.inventory()?;
    let names = names(words, &*packages, &inventory)?;
    refresh_lists(&*packages, refresh.unwrap_or(true), options)?;
    let plain = Vec::from_iter(names.iter().map(|(_, name)| &**name));
    let candidates = packages.candidates(&plain, options)?;
    let newer = |name: &str| {
        let candidate = candidates.get(name)?;
        let latest = candidate.preferred.clone()?;
        let installed = inventory.version(&candidate.name).filter(|_| !show_installed);
        installed
            .is_none_or(|installed| packages.compare(installed, &latest).is_lt())
            .then_some(latest)
    };
    Ok(map_names(&names, &|name| newer(name).unwrap_or_default().into()))
}

/// A package name as given, and in canonical form.
type RequestedName = (String, PackageName);

fn words(args: &Rest) -> Vec<String> {
    args.0.iter().map(data::text).collect()
}

fn names(
    words: Vec<String>,
    packages: &dyn PackageManager,
    inventory: &Inventory,
) -> Result<Vec<RequestedName>> {
    let resolve =
        |name: String| Ok((name.clone(), packages.canonical(name.try_into()?, inventory)?));
    words.into_iter().map(resolve).collect()
}

/// Like [`names`], with each glob replaced by the installed packages that match it.
fn installed_names(
    args: &Rest,
    packages: &dyn PackageManager,
    inventory: &Inventory,
) -> Result<Vec<RequestedName>> {
    let expand = |word: String| match word.contains('*') {
        true => {
            let all = inventory.matching(&word).into_iter();
            all.filter(|name| inventory.version(name).is_some()).map(str::to_owned).collect()
        }
        false => vec![word],
    };
    names(words(args).into_iter().flat_map(expand).collect(), packages, inventory)
}

fn map_names(names: &[RequestedName], lookup: &dyn Fn(&str) -> Value) -> Value {
    match names {
        [] => "".into(),
        [(_, only)] => lookup(only),
        _ => names.iter().map(|(given, name)| (given.clone(), lookup(name))).collect(),
    }
}
