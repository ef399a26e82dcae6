//! What bulk imports share: rows from JSON or CSV, and a result for each.

use chrono_tz::Tz;
use quota_engine::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

use super::sheet::{self, SheetRow};
use super::{Problem, Result, input};

/// An import is one transaction, which other changes wait for.
const MAX_ROWS: usize = 100_000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ImportOptions {
    /// Report what would happen, and change nothing.
    #[serde(default)]
    #[param(required = false)]
    pub dry_run: bool,
    /// Columns or fields to leave out, separated by commas. Any other that is unknown rejects its row.
    #[serde(default)]
    #[param(required = false)]
    ignore: String,
}

/// What became of each row. One bad row does not stop the others.
#[derive(Serialize, ToSchema)]
pub struct ImportReport {
    dry_run: bool,
    rejected: usize,
    results: Vec<RowResult>,
}

/// What became of one row.
#[derive(Serialize, ToSchema)]
pub struct RowResult {
    /// The position among the rows, from 1.
    row: usize,
    /// The line in a CSV file, if the row was rejected.
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
    status: RowStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// What an import did with a row.
#[derive(Serialize, ToSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum RowStatus {
    Created,
    Updated,
    Unchanged,
    Rejected,
}

/// Reads `{"<list>": [...]}`, or CSV whose header has the `required` columns.
pub fn rows(body: &[u8], list: &str, required: &[&str], options: &ImportOptions) -> Result<Vec<SheetRow>> {
    let ignored: Vec<_> = options.ignore.split(',').map(sheet::column_name).collect();
    let wanted = |mut cells: Map<String, Value>| {
        cells.retain(|name, _| options.ignore.is_empty() || !ignored.contains(&sheet::column_name(name)));
        cells
    };
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
    if text.starts_with(b"{") {
        let mut document: Map<String, Value> = input::json(body)?;
        let rows = document.remove(list);
        if let Some(other) = document.keys().next() {
            return Err(Problem::invalid(other, format!("unknown field, expected `{list}`")));
        }
        let Some(Value::Array(rows)) = rows else {
            return Err(Problem::invalid(list, "the body must be CSV, or JSON that has this list"));
        };
        input::check_count(list, rows.len(), MAX_ROWS)?;
        Ok(rows.into_iter().map(|row| SheetRow { line: 0, cells: input::from_value(row).map(wanted) }).collect())
    } else {
        let typed = |row: SheetRow| SheetRow { cells: row.cells.map(wanted).and_then(type_cells), ..row };
        Ok(sheet::read(body, required, MAX_ROWS)?.into_iter().map(typed).collect())
    }
}

/// Turns the cells of columns that are not text into what JSON would hold.
fn type_cells(mut cells: Map<String, Value>) -> Result<Map<String, Value>> {
    let zone = cells.get("timezone").and_then(Value::as_str).map_or(Ok(Tz::UTC), input::zone)?;
    for (column, cell) in &mut cells {
        let text = cell.as_str().unwrap_or_default();
        *cell = match column.as_str() {
            "expires_at" | "billing_anchor" => {
                time(text, zone).map_err(|reason| Problem::invalid(column, reason))?.to_string().into()
            }
            "routes" | "allowed_ips" => text.split([',', ';', '|', ' ']).filter(|item| !item.is_empty()).collect(),
            "suspended" | "disabled" | "manage_keys" => match text.to_lowercase().as_str() {
                "true" | "yes" | "1" => true.into(),
                "false" | "no" | "0" => false.into(),
                _ => return Err(Problem::invalid(column, format!("`{text}` is neither true nor false"))),
            },
            "overrides" | "metadata" | "limits" => serde_json::from_str(text)
                .map_err(|error| Problem::invalid(column, format!("must be JSON: {error}")))?,
            _ => continue,
        };
    }
    Ok(cells)
}

/// The spellings in which day and month cannot be confused. Without an offset a time is in `zone`.
fn time(text: &str, zone: Tz) -> Result<Timestamp, String> {
    use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};
    const DATES: [&str; 9] =
        ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y", "%d.%m.%Y"];
    const TIMES: [&str; 4] = ["T%H:%M:%S%.f", " %H:%M:%S%.f", "T%H:%M", " %H:%M"];
    let naive = DATES.iter().filter_map(|date| {
        let with_time =
            TIMES.iter().find_map(|time| NaiveDateTime::parse_from_str(text, &format!("{date}{time}")).ok());
        with_time.or_else(|| Some(NaiveDate::parse_from_str(text, date).ok()?.and_time(NaiveTime::MIN)))
    });
    let local = naive.filter_map(|time| time.and_local_timezone(zone).earliest());
    // Databases print an offset as +00 or +0000.
    let with_offset = TIMES.iter().filter_map(|time| DateTime::parse_from_str(text, &format!("%F{time}%#z")).ok());
    let times = with_offset.map(|time| time.to_utc()).chain(local.map(|time| time.to_utc()));
    let mut spellings = std::iter::once(text.to_owned()).chain(times.map(|time| time.to_rfc3339()));
    spellings.find_map(|spelling| spelling.parse().ok()).ok_or_else(|| {
        format!("`{text}` is not a date that can be read only one way; write it as 2027-01-31 or 2027-01-31T12:00:00Z")
    })
}

impl ImportReport {
    /// Takes each row through `import`, which gives its status and id.
    pub fn of(
        rows: Vec<SheetRow>,
        dry_run: bool,
        mut import: impl FnMut(Map<String, Value>) -> Result<(RowStatus, Option<String>)>,
    ) -> Self {
        let result = |(row, SheetRow { line, cells })| match cells.and_then(&mut import) {
            Ok((status, id)) => RowResult { row, line: None, status, id, error: None },
            Err(problem) => RowResult {
                row,
                line: (line > 0).then_some(line),
                status: RowStatus::Rejected,
                id: None,
                error: Some(problem.detail),
            },
        };
        let results: Vec<_> = (1..).zip(rows).map(result).collect();
        Self {
            dry_run,
            rejected: results.iter().filter(|result| result.status == RowStatus::Rejected).count(),
            results,
        }
    }
}

/// The text in one column of every row.
pub fn column<'r>(rows: &'r [SheetRow], name: &str) -> Vec<&'r str> {
    rows.iter().filter_map(|row| row.cells.as_ref().ok()?.get(name)?.as_str()).collect()
}

/// Removes a required text field from a row.
pub fn take_text(cells: &mut Map<String, Value>, name: &str) -> Result<String> {
    match cells.remove(name) {
        Some(Value::String(text)) => Ok(text),
        _ => Err(Problem::invalid(name, "is required, as text")),
    }
}
