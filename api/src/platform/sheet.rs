//! CSV, as spreadsheets save it and as they open it.

use std::borrow::Cow;

use quota_engine::Invalid;
use serde_json::{Map, Value};

use super::{Problem, Result};

/// Titles and notes above the header are skipped, up to this many lines.
const HEADER_SEARCH_LINES: usize = 20;

/// A row's line in the file, and its filled cells by column.
pub struct SheetRow {
    pub line: u64,
    pub cells: Result<Map<String, Value>>,
}

/// Reads up to `most` rows under the first line that names all `required` columns.
pub fn read(body: &[u8], required: &[&str], most: usize) -> Result<Vec<SheetRow>> {
    let malformed = |detail: String| Problem::new(400, "malformed_csv", detail);
    let text = str::from_utf8(body).map_err(|error| malformed(format!("the file must be saved as UTF-8: {error}")))?;
    for delimiter in *b",;\t|" {
        let mut builder = csv::ReaderBuilder::new();
        builder.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(delimiter);
        let mut records = builder.from_reader(text.as_bytes()).into_records();
        let names = records.by_ref().take(HEADER_SEARCH_LINES).flatten();
        let mut headers = names.map(|record| record.iter().map(column_name).collect::<Vec<_>>());
        let Some(header) = headers.find(|names| required.iter().all(|name| names.iter().any(|found| found == name)))
        else {
            continue;
        };
        let mut rows = Vec::new();
        for record in records {
            let record = record.map_err(|error| malformed(error.to_string()))?;
            if record.iter().any(|cell| !cell.is_empty()) {
                Invalid::unless(rows.len() < most, "body", format_args!("may hold at most {most} rows"))?;
                let line = record.position().map_or(0, |position| line_of(body, position));
                rows.push(SheetRow { line, cells: cells(&header, &record) });
            }
        }
        return Ok(rows);
    }
    Err(malformed(format!(
        "the body is neither a JSON object nor CSV with a header that names {}",
        required.join(" and ")
    )))
}

/// A record's position is where the one before it ended, ahead of any empty lines and the `\n` of a `\r\n`.
fn line_of(body: &[u8], position: &csv::Position) -> u64 {
    let line_ends = body[position.byte() as usize..].iter().take_while(|byte| b"\r\n".contains(byte));
    position.line() + line_ends.filter(|&&byte| byte == b'\n').count() as u64
}

/// `Expires At`, `expires-at` and `EXPIRES_AT` are one column, and so are `SHA-256` and `sha256`.
pub fn column_name(title: &str) -> String {
    let lower = title.to_lowercase();
    let words: Vec<_> = lower.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    words.join("_").replace("sha_256", "sha256")
}

fn cells(header: &[String], record: &csv::StringRecord) -> Result<Map<String, Value>> {
    let mut cells = Map::new();
    for (index, cell) in record.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
        let name = header.get(index).filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| {
            Problem::invalid(format!("column {}", index + 1), "has a value but no name in the header")
        })?;
        if cells.insert(name.clone(), cell.into()).is_some() {
            return Err(Problem::invalid(name, "is the name of two columns"));
        }
    }
    Ok(cells)
}

/// Writes rows of text. A cell that a spreadsheet would run as a formula gets a leading apostrophe.
pub fn write(rows: impl IntoIterator<Item = Vec<String>>) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        let cells = row.iter().map(|cell| match cell.starts_with(['=', '+', '-', '@', '\t', '\r']) {
            true => Cow::Owned(format!("'{cell}").into_bytes()),
            false => Cow::Borrowed(cell.as_bytes()),
        });
        writer.write_record(cells).map_err(Problem::internal)?;
    }
    writer.into_inner().map_err(Problem::internal)
}
