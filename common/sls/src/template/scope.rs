//! The variables of a render.

use std::rc::{Rc, Weak};
use std::sync::Arc;

use brine_jinja::{Heap, Value, Variables};
use brine_wire::value::{Map, Value as Data};

use super::convert::{self, Order};
use super::salt::{Functions, Salt};

/// Clones share their lists and maps, as Salt's templates do within a run.
#[derive(Clone)]
pub struct Scope {
    variables: Variables,
    /// Variables that Salt does not define.
    extras: Variables,
    salt: Rc<Salt>,
    heap: Rc<Heap>,
}

/// What a render keeps of its scope. It is weak because the heap frees the render's cycles.
pub(super) struct WeakScope {
    salt: Weak<Salt>,
    heap: Weak<Heap>,
}

impl WeakScope {
    pub(super) fn salt(&self) -> brine_jinja::Result<Rc<Salt>> {
        Salt::upgrade(&self.salt)
    }

    /// A scope for a render inside this one, with only `salt`, `grains`, `pillar` and `opts`.
    pub(super) fn inner(&self) -> brine_jinja::Result<Scope> {
        let (salt, heap) = (self.salt()?, self.heap.upgrade().unwrap_or_default());
        let mut variables = salt.all_shared();
        variables.insert("salt".into(), salt.value());
        Ok(Scope { variables, extras: Variables::default(), salt, heap })
    }
}

impl Scope {
    /// `functions` are what `salt[...]` calls.
    pub fn new(functions: Arc<dyn Functions>) -> Self {
        let salt = Rc::new(Salt::new(functions));
        Self {
            variables: Variables::from_iter([("salt".into(), salt.value())]),
            extras: Variables::default(),
            salt,
            heap: Rc::default(),
        }
    }

    /// Sets a variable. Its maps keep their order in the `yaml` filter, as an SLS file's do in
    /// Salt.
    pub fn set(&mut self, name: &str, value: &Data) {
        self.set_value(name, convert::from_data(value, Order::Insertion));
    }

    pub(super) fn set_value(&mut self, name: &str, value: Value) {
        self.variables.insert(name.into(), value);
    }

    pub(super) fn downgrade(&self) -> WeakScope {
        WeakScope { salt: Rc::downgrade(&self.salt), heap: Rc::downgrade(&self.heap) }
    }

    /// Sets a variable that Salt leaves undefined. Reading it is reported as a difference.
    pub fn set_extra(&mut self, name: &str, text: &str) {
        self.extras.insert(name.into(), text.into());
    }

    /// Sets `grains`, `pillar` or `opts`, both as a variable and for lookups such as `grains.get`.
    pub fn set_map(&mut self, name: &str, entries: &Map) {
        let order = if name == "pillar" { Order::Insertion } else { Order::Sorted };
        let map = convert::from_map(entries, order);
        self.salt.share(name, map.clone());
        self.variables.insert(name.into(), map);
    }

    /// The variables of a state run. As on Salt's minions, `osrelease_info` is a tuple, and `opts` has
    /// the grains and the pillar too.
    pub fn of_minion(
        functions: Arc<dyn Functions>,
        grains: &Map,
        pillar: &Map,
        opts: &Map,
    ) -> Self {
        let mut scope = Self::new(functions);
        let heap = scope.heap.clone();
        let _entered = heap.enter();
        [("grains", grains), ("pillar", pillar), ("opts", opts)]
            .into_iter()
            .for_each(|(name, map)| scope.set_map(name, map));
        let [grains, pillar, opts] =
            ["grains", "pillar", "opts"].map(|name| scope.variables[name].clone());
        // Only a render has a budget, so nothing here fails.
        let put = |map: &Value, name: &str, value| {
            map.as_dict().map(|map| map.insert(name.into(), value))
        };
        if let Some(Value::List(parts)) =
            grains.as_dict().and_then(|it| it.get_str("osrelease_info"))
        {
            put(&grains, "osrelease_info", Value::Tuple(parts));
        }
        put(&opts, "grains", grains);
        put(&opts, "pillar", pillar);
        scope
    }

    /// A clone with deep copies of `grains` and `pillar`. In Salt, an SLS file does not share them
    /// with the functions, though a managed file's template does.
    pub fn with_own_copies(&self) -> Self {
        let mut own = self.clone();
        for (name, value) in &mut own.variables {
            if ["grains", "pillar"].contains(&&**name)
                && let Ok(copy) = convert::deep_copy(value)
            {
                *value = copy;
            }
        }
        own
    }

    /// A part of the pillar, with the changes that templates have made to it.
    pub fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> anyhow::Result<Option<Data>> {
        let find = || {
            let Some(pillar) = self.variables.get("pillar") else { return Ok(None) };
            let found = super::traverse::traverse(pillar, &path.into(), delimiter.unwrap_or(":"))?;
            found.as_ref().map(convert::to_data).transpose()
        };
        find().map_err(|error: brine_jinja::Error| anyhow::anyhow!("{error}"))
    }

    /// The whole pillar with those changes, or `None` if they cannot be represented as data.
    pub fn pillar(&self) -> Option<Map> {
        match convert::to_data(self.variables.get("pillar")?) {
            Ok(Data::Object(pillar)) => Some(pillar),
            _ => None,
        }
    }

    #[cfg(test)]
    pub(super) fn get(&self, name: &str) -> Option<&Value> {
        self.variables.get(name)
    }

    /// Whether this is an SLS file's scope. As in Salt, a top file's is not.
    pub(super) fn is_of_sls(&self) -> bool {
        self.variables.get("sls").and_then(Value::as_str).is_some_and(|name| !name.is_empty())
    }

    pub(super) fn functions(&self) -> &dyn Functions {
        &*self.salt.functions
    }

    pub(super) fn variables(&self) -> Variables {
        self.variables.clone()
    }

    pub(super) fn extras(&self) -> Variables {
        self.extras.clone()
    }

    pub(super) fn heap(&self) -> &Heap {
        &self.heap
    }
}
