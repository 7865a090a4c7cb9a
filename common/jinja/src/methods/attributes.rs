//! `value.name`, and its fallback to and from `value[key]`.

use crate::value::Object;
use crate::{List, Result, Value};

impl Value {
    /// `value.name`: an attribute, or else an item. `None` is undefined.
    pub fn attribute_or_item(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.attribute(name)?.or_else(|| self.as_dict()?.get_str(name)))
    }

    /// `value[key]`: an item, or else an attribute. `None` is undefined.
    pub fn item_or_attribute(&self, key: &Self) -> Result<Option<Self>> {
        match (self.item(key)?, key.as_str()) {
            (None, Some(name)) => self.attribute(name),
            (item, _) => Ok(item),
        }
    }

    /// The sandbox hides every attribute that begins with `_`.
    pub fn attribute(&self, name: &str) -> Result<Option<Self>> {
        if let Some(method) = super::find(self.defined()?, name) {
            return Ok(Some(Object::Method(method, List::new(vec![self.clone()])).into()));
        }
        let Some(object) = self.as_object().filter(|_| !name.starts_with('_')) else {
            return Ok(None);
        };
        Ok(match (object, name) {
            (Object::Namespace(variables), _) => variables.get_str(name),
            (Object::Render(object), _) => object.attribute(name)?,
            (Object::Host(host), _) => host.get(name),
            (Object::Group(pair), "grouper") => pair.get(0),
            (Object::Group(pair), "list") => pair.get(1),
            (Object::Cycler(items, place), "current") => items.get(place.get()),
            (Object::Range(range), "start") => Some(range.start.into()),
            (Object::Range(range), "stop") => Some(range.stop.into()),
            (Object::Range(range), "step") => Some(range.step.into()),
            _ => None,
        })
    }
}
