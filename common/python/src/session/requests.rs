//! The requests that a session can make.

use std::collections::BTreeMap;
use std::time::Duration;

use brine_runtime::function::Return;
use brine_wire::Call;
use brine_wire::value::{Map, Value, from_value};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Host, Session, questions};
use crate::error::{Error, Failure};
use crate::function::{Function, Kind, Origin};
use crate::output;

/// How long a module may take to load, when it is only listed.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// A call of a Python function.
pub struct Request<'a> {
    pub kind: Kind,
    pub call: &'a Call,
    /// Keyword arguments that are passed only if the function has `**kwargs`, such as `__pub_jid`.
    pub optional: Map,
    /// Globals that modules have during this call, such as `__env__`.
    pub variables: Map,
}

impl<'a> Request<'a> {
    pub fn new(kind: Kind, call: &'a Call) -> Self {
        Self { kind, call, optional: Map::new(), variables: Map::new() }
    }
}

/// A file for the `py` renderer.
pub struct Script<'a> {
    /// Its name in errors.
    pub path: &'a str,
    pub source: &'a str,
    /// Its globals. `grains`, `pillar` and `opts` default to the host's, and `saltenv` and `sls`
    /// also become `__env__` and `__sls__`.
    pub variables: Map,
}

#[derive(Debug, Default, Deserialize)]
pub struct Grains {
    pub values: Map,
    /// Of the modules and functions whose grains are missing.
    pub failures: Vec<Failure>,
}

impl Session {
    /// Describes the function that [`call`](Self::call) would run.
    pub fn describe(&self, host: &dyn Host, kind: Kind, name: &str) -> Result<Function, Error> {
        value_of(self.request_function(host, kind, name, message("describe", []))?)
    }

    /// Like [`describe`](Self::describe), but also finds a function of Salt's whose module does not
    /// load on this host, as when an earlier state is to install its program.
    pub fn describe_declared(
        &self,
        host: &dyn Host,
        kind: Kind,
        name: &str,
    ) -> Result<Function, Error> {
        value_of(self.request_function(host, kind, name, message("describe_declared", []))?)
    }

    /// Calls a custom function, or else Salt's. It is [absent](Error::Absent) if Brine's own
    /// function comes first.
    pub fn call(&self, host: &dyn Host, request: &Request) -> Result<Return, Error> {
        let Call { function, args, kwargs } = request.call;
        let fields = [
            ("args", args.iter().map(|it| it.value.clone()).collect()),
            ("kwargs", kwargs.iter().map(|(name, it)| (name.as_str(), it.value.clone())).collect()),
            ("optional", request.optional.clone().into()),
            ("variables", request.variables.clone().into()),
        ];
        let mut reply =
            self.request_function(host, request.kind, function, message("call", fields))?;
        let retcode = reply.get("retcode").and_then(Value::as_i64).unwrap_or_default() as i32;
        Ok(Return { value: reply.remove("value").unwrap_or_default(), retcode })
    }

    fn request_function(
        &self,
        host: &dyn Host,
        kind: Kind,
        name: &str,
        mut request: Map,
    ) -> Result<Map, Error> {
        let absent = |reason| Error::Absent { name: name.to_owned(), reason };
        if !self.may_provide(kind, name, host.has_builtin(kind, name)) {
            return Err(absent(None));
        }
        let route = questions::route(host, self.code(), kind, name);
        request.extend([("kind", kind.name().into()), ("name", name.into()), ("route", route)]);
        match self.request(host, request, None) {
            Ok(reply) => match reply.get("absent") {
                Some(reason) => Err(absent(reason.as_str().map(String::from))),
                None => Ok(reply),
            },
            Err(Error::Unavailable(reason)) => Err(absent(Some(reason))),
            Err(error) => Err(error),
        }
    }

    /// The functions of one origin, or those of one of its modules, sorted by name. Salt's do not
    /// include those that Brine has. A custom module that fails to load is logged and left out.
    pub fn list(
        &self,
        host: &dyn Host,
        kind: Kind,
        origin: Origin,
        module: Option<&str>,
    ) -> Result<Vec<Function>, Error> {
        let mut all = Vec::<Function>::new();
        if origin == Origin::Custom {
            // A module that ends its worker must not take this session's `__context__` with it.
            let session = self.separate(self.code().clone());
            for path in self.code().paths(kind, module) {
                let fields = [("kind", kind.name().into()), ("path", path.into())];
                let reply =
                    session.request(host, message("list_custom", fields), Some(LIST_TIMEOUT));
                match reply.and_then(value_of::<Vec<Function>>) {
                    Ok(functions) => all.extend(functions),
                    Err(error @ Error::Cancelled(_)) => return Err(error),
                    Err(error) => {
                        output::log(output::WARNING, format!("cannot list {path}: {error}"))
                    }
                }
            }
        } else if self.pool().has_salt() {
            let fields = [("kind", kind.name().into()), ("module", module.into())];
            all = value_of(self.request(host, message("list_salt", fields), None)?)?;
            all.retain(|function| !host.has_builtin(kind, &function.name));
        }
        all.retain(|function| {
            module.is_none_or(|module| function.name.split('.').next() == Some(module))
                && !host.is_disabled(kind, &function.name)
        });
        // The first of each name wins.
        let named = all.into_iter().rev().map(|function| (function.name.clone(), function));
        Ok(BTreeMap::from_iter(named).into_values().collect())
    }

    /// Loads each execution, state and beacon module, and returns the paths of those that raise an
    /// exception, end their worker or hang.
    pub fn import_failures(&self, host: &dyn Host) -> Result<Vec<(String, Failure)>, Error> {
        let (session, mut failures) = (self.separate(self.code().clone()), Vec::new());
        for kind in [Kind::Modules, Kind::States, Kind::Beacons] {
            for path in self.code().paths(kind, None) {
                let fields = [("kind", kind.name().into()), ("path", path.into())];
                match session.request(host, message("load", fields), Some(LIST_TIMEOUT)) {
                    Ok(_) => {}
                    Err(Error::Failed(failure)) => failures.push((path.to_owned(), failure)),
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(failures)
    }

    /// Runs the modules of `_grains`, each for at most `timeout`. The host's grains must not depend
    /// on them.
    pub fn grains(&self, host: &dyn Host, timeout: Duration) -> Result<Grains, Error> {
        let mut all = Grains::default();
        for path in self.code().paths(Kind::Grains, None) {
            let fields = [("path", path.into()), ("earlier", all.values.clone().into())];
            match self.request(host, message("grains", fields), Some(timeout)).and_then(value_of) {
                Ok(Grains { values, failures }) => {
                    all.values = values;
                    all.failures.extend(failures);
                }
                Err(Error::Failed(mut failure)) => {
                    failure.place.get_or_insert_with(|| path.to_owned());
                    all.failures.push(failure);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(all)
    }

    /// Executes a script, and returns what its `run()` does.
    pub fn render(&self, host: &dyn Host, script: &Script) -> Result<Value, Error> {
        let fields = [
            ("path", script.path.into()),
            ("source", script.source.trim_start_matches('\u{feff}').into()),
            ("variables", script.variables.clone().into()),
        ];
        Ok(self.request(host, message("render", fields), None)?.remove("value").unwrap_or_default())
    }
}

fn message<const N: usize>(request: &str, fields: [(&str, Value); N]) -> Map {
    fields.into_iter().chain([("request", request.into())]).collect()
}

fn value_of<T: DeserializeOwned>(mut reply: Map) -> Result<T, Error> {
    from_value(reply.remove("value").unwrap_or_default()).map_err(|error| {
        let message = format!("Python sent an invalid reply: {error}");
        Error::Failed(Failure { message, ..Failure::default() })
    })
}
