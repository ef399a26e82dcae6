//! Finding a call's route: a literal segment beats `{name}`, which beats `{*rest}`, from the left.

use std::sync::Arc;

use foldhash::HashMap;
use quota_engine::Invalid;

use super::paths::{self, RequestPath};
use super::routes::Route;

/// Bounds the depth of a search.
const MAX_SEGMENTS: usize = 32;

#[derive(Default)]
pub struct Router {
    literal: HashMap<String, Router>,
    parameter: Option<Box<Router>>,
    here: Vec<Arc<Route>>,
    /// These also match with nothing after this point, since a trailing slash is not part of a path.
    rest: Vec<Arc<Route>>,
}

impl Router {
    pub fn add(&mut self, route: Arc<Route>) -> Result<(), Invalid> {
        let segments: Vec<_> = route.path.split('/').filter(|segment| !segment.is_empty()).collect();
        let well_formed = route.path.starts_with('/') && segments.len() <= MAX_SEGMENTS && route.path.len() <= 1024;
        Invalid::unless(well_formed, "path", "must start with `/`, and have at most 32 segments and 1024 bytes")?;
        let (mut node, mut catches_rest) = (self, false);
        for segment in segments {
            Invalid::unless(!catches_rest, "path", "`{*name}` must come last")?;
            match segment
                .strip_prefix('{')
                .and_then(|inner| inner.strip_suffix('}'))
                .filter(|name| !name.contains(['{', '}']))
            {
                Some(name) if name.starts_with('*') => catches_rest = true,
                Some(_) => node = node.parameter.get_or_insert_default(),
                None => {
                    let odd = segment.contains(['{', '}', '*', '?', '#', ';', '\\'])
                        || segment.contains(char::is_control)
                        || segment.starts_with(':');
                    let reason = format_args!("`{segment}` must be plain text, `{{name}}` or `{{*name}}`");
                    Invalid::unless(!odd && !matches!(segment, "." | ".."), "path", reason)?;
                    node = node.literal.entry(paths::fold(segment).into()).or_default();
                }
            }
        }
        let routes = if catches_rest { &mut node.rest } else { &mut node.here };
        if let Some(twin) = routes.iter().find(|other| other.method == route.method) {
            return Err(Invalid::new("path", format!("matches the same calls as the route `{}`", twin.name)));
        }
        routes.push(route);
        Ok(())
    }

    /// Fails if servers could disagree on which route the path is.
    pub fn find(&self, method: Option<&str>, path: &RequestPath) -> Result<Option<&Arc<Route>>, &'static str> {
        let route = self.search(method, &path.segments());
        let same = |reading: &Vec<String>| self.search(method, reading).map(Arc::as_ptr) == route.map(Arc::as_ptr);
        if path.loose_readings().iter().all(same) {
            Ok(route)
        } else {
            Err("an escaped slash, a backslash or a `;` makes the path's route ambiguous")
        }
    }

    fn search(&self, method: Option<&str>, segments: &[impl AsRef<str>]) -> Option<&Arc<Route>> {
        let exact = match segments {
            [] => for_method(&self.here, method),
            [first, others @ ..] => (self.literal.get(first.as_ref()).into_iter().chain(self.parameter.as_deref()))
                .find_map(|child| child.search(method, others)),
        };
        exact.or_else(|| for_method(&self.rest, method))
    }
}

fn for_method<'r>(routes: &'r [Arc<Route>], method: Option<&str>) -> Option<&'r Arc<Route>> {
    let named = |wanted: &str| {
        routes.iter().find(|route| route.method.as_deref().is_some_and(|own| own.eq_ignore_ascii_case(wanted)))
    };
    let any = || routes.iter().find(|route| route.method.is_none());
    match method {
        Some(method) if method.eq_ignore_ascii_case("HEAD") => named(method).or_else(|| named("GET")).or_else(any),
        Some(method) => named(method).or_else(any),
        // A check that leaves the method out still means this path, and not the default cost.
        None => named("GET").or_else(any).or_else(|| routes.iter().max_by_key(|route| route.cost)),
    }
}
