#let parts = json("document.json")
#let (quiet, rule, wash, bad) = (rgb("#566072"), rgb("#d8dde6"), rgb("#f4f6fa"), rgb("#b3261e"))
#let tones = (bad: bad, good: rgb("#1b6e3c"), open: rgb("#8a5a00"), plain: rgb("#24509a"))

// Hashes and file names have no spaces, and would run out of their cells.
#let wrapped(words) = {
  show regex("[!-~\p{Latin}\p{Cyrillic}\p{Greek}]{21,}|\S{31,}"): long => long.text.clusters().join(box())
  words
}

#set document(title: parts.first().title)
#set text(size: 10pt, fill: rgb("#1c2430"), ligatures: false)
#set page(paper: "a4", margin: (x: 18mm, top: 18mm, bottom: 20mm), footer: context {
  set text(size: 8.5pt, fill: quiet)
  grid(columns: (1fr, auto), gutter: 8mm, wrapped(parts.first().title), [Page #counter(page).display("1 of 1", both: true)])
})
#show heading.where(level: 1): set text(size: 16pt)
#show heading.where(level: 2): set text(size: 12pt)
#show heading: set block(above: 16pt, below: 8pt)
#set table(stroke: (bottom: 0.5pt + rule, rest: none), inset: (x: 4pt, y: 4.5pt))

#let bar(interval, height: 8pt) = block(width: 100%, height: height, {
  place(horizon, line(length: 100%, stroke: 1pt + rule))
  place(horizon, dx: interval.low * 100%, rect(width: (interval.high - interval.low) * 100%, height: height * 0.45, fill: rgb("#7d9fd6")))
  if interval.limit != none { place(dx: interval.limit * 100%, line(angle: 90deg, length: height, stroke: 1.2pt + bad)) }
  place(horizon, dx: interval.value * 100% - height * 0.3, circle(radius: height * 0.3, fill: rgb("#1c2430")))
})

#let gauge((name, interval)) = block(above: 14pt, breakable: false, {
  [*#name:* #interval.text]
  pad(x: 5mm, {
    bar(interval, height: 16pt)
    block(above: 4pt, width: 100%, height: 9pt, for (at, tick) in interval.ticks {
      place(dx: at * 100% - 10mm, box(width: 20mm, align(center, text(size: 8.5pt, fill: quiet, tick))))
    })
  })
})

#let cell(value) = {
  if type(value) != str { return pad(x: 3pt, bar(value)) }
  if value in ("failed", "FAIL") { return text(fill: bad, weight: "bold", value) }
  wrapped(value)
}

#let data-table(data) = text(size: if data.widths.len() > 7 { 7.5pt } else { 9pt }, table(
  columns: data.widths.map(width => width * 1fr),
  align: (column, _) => if column in data.numeric { right } else { left },
  ..if data.head != () { (table.header(..data.head.map(name => text(fill: quiet, weight: "bold", name))),) },
  ..data.rows.flatten().map(value => table.cell(breakable: type(value) == str and value.len() > 600, cell(value))),
))

#let reply(name, pieces) = {
  text(fill: quiet, name + ": ")
  for (words, is-target) in pieces { if is-target { highlight(fill: rgb("#ffe08a"), strong(wrapped(words))) } else { wrapped(words) } }
  parbreak()
}

#let picture(data, side) = stack(
  spacing: 3pt,
  image(read(data.file, encoding: none), width: side, height: side, fit: "contain", scaling: "pixelated", alt: data.caption),
  text(size: 7.5pt, fill: quiet, data.caption),
)

#let answers(data) = {
  reply("Question", ((data.question, false),))
  reply("Clean", data.clean_text)
  reply("Patched", data.patched_text)
}

#let code(line) = block(fill: wash, inset: 5pt, spacing: 2pt, width: 100%, text(font: "DejaVu Sans Mono", size: 7.5pt, {
  line.split(" ").map(word => if word.len() > 20 { wrapped(word) } else { box(word) }).join(" ")
}))

#let card(data) = block(breakable: false, spacing: 0pt, inset: (y: 5pt), stroke: (top: 0.5pt + rule), grid(
  columns: (..data.pictures.map(_ => auto), 1fr),
  gutter: 2.5mm,
  ..data.pictures.map(each => picture(each, 80mm / data.pictures.len())),
  {
    set text(size: 8.5pt)
    set par(spacing: 6pt, leading: 4pt)
    [#text(fill: if data.fooled { bad } else { quiet }, weight: "bold", upper(data.outcome)) #h(4pt) #strong(wrapped(data.source))]
    parbreak()
    answers(data)
    text(fill: quiet, data.detail)
  },
))

#let section(data) = {
  heading(level: 2, data.title)
  if data.note != "" { block(sticky: data.table != none or data.cards != () or data.charts != (), text(fill: quiet, size: 9.5pt, wrapped(data.note))) }
  if data.table != none { data-table(data.table) }
  if data.charts != () {
    block(breakable: false, grid(columns: (1fr, 1fr), gutter: 8mm, ..data.charts.map(chart => {
      strong(chart.title)
      image(bytes(chart.svg), format: "svg", width: 100%, alt: chart.title)
      text(fill: quiet, size: 9pt, chart.note)
    })))
  }
  if data.code != "" { code(data.code) }
  if data.cards != () { block(above: 8pt, data.cards.map(card).join()) }
}

#let label(words) = block(above: 1.2em, below: 0.6em, sticky: true, text(size: 1.15em, weight: "bold", words))

#let signatures = block(breakable: false, {
  label[Sign-off]
  table(
    columns: (24mm, 1fr, 28mm, 1fr),
    rows: (auto, 9mm, 9mm),
    align: bottom,
    ..("", "Name", "Date", "Signature").map(name => text(fill: quiet, size: 9pt, name)),
    ..("Audited by", "", "", "", "Approved by", "", "", ""),
  )
})

#let opening(part) = {
  let (first, tone) = (part.opening, tones.at(part.opening.tone))
  block(width: 100%, fill: wash, stroke: (left: 4pt + tone), inset: 10pt, {
    par(text(size: 1.25em, wrapped(first.headline)))
    par[#text(size: 1.3em, weight: "bold", fill: tone, first.verdict) #h(4pt) *#first.meaning* #wrapped(first.reason)]
    list(..first.caveats.map(wrapped))
  })
  if first.example != none {
    let pictures = first.example.pictures.slice(0, 2).map(each => picture(each, 30mm))
    grid(columns: (auto, auto, 1fr), gutter: 3mm, ..pictures, { set par(spacing: 0.7em); answers(first.example) })
  }
  first.gauges.map(gauge).join()
  text(size: 0.85em, fill: quiet, {
    if first.gauges != () [The dot is what was measured, and the bar is the range that the verdict goes by. ]
    if first.gauges.any(((_, interval)) => interval.limit != none) [The red line is the limit. ]
    for (term, meaning) in first.terms [*#term*: #meaning. ]
  })
  label[Next step]
  wrapped(first.next_step)
  block(above: 0.6em, first.commands.map(code).join())
  if part.facts != () {
    label[What was audited]
    grid(columns: (auto, 1fr), gutter: 0.55em, column-gutter: 12pt, ..part.facts.map(((name, value)) => (text(fill: quiet, name), wrapped(value))).flatten())
  }
}

#for (number, part) in parts.enumerate() {
  pagebreak(weak: true)
  let overview = if part.overview != none { data-table(part.overview) }
  let limits = { label[What this does not show]; list(..part.limits.map(wrapped)) }
  let (title, signed) = (heading(level: 1, wrapped(part.title)), if number == 0 { signatures })
  // The signatures stay on the page that decides, beside the digest. The type shrinks, and then the rest moves behind them.
  context {
    let orders = ((opening(part) + overview + limits, none), (opening(part) + limits, overview), (opening(part), overview + limits))
    let choices = orders.map(order => (10pt, 9pt, 8pt).map(size => (text(size: size, order.first()), order.last()))).join()
    let fits((first, _)) = measure(title + first + signed, width: 174mm).height < 255mm
    let (first, rest) = (..choices.filter(fits), choices.last()).first()
    title + first + signed + rest
  }
  if part.sections != () { pagebreak(weak: true) }
  if number == 0 and (part.sections != () or parts.len() > 1) { outline(title: [Contents], depth: if parts.len() > 1 { 1 } else { 2 }) }
  heading(level: 2)[The result in full]
  par(wrapped(part.finding))
  part.counts.map(((count, name)) => [#text(size: 15pt, weight: "bold", str(count)) #name]).join(text(fill: quiet)[#h(8pt) → #h(8pt)])
  part.sections.map(section).join()
}
