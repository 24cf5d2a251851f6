// Updates the page in place, which preserves a text selection, a tooltip and the scroll position.
// Bokeh runs this as a function's body. `parts` maps each part's name to the model with its HTML.

const page = document.querySelector(".page") ?? makePage()
const selection = document.getSelection()
const ranges = Array.from({ length: selection.rangeCount }, (_, i) => selection.getRangeAt(i))
const selected = selectedNodes()

for (const [name, model] of Object.entries(parts)) {
  const part = page.querySelector(`:scope > .${name}`)
  const fresh = document.createElement("template")
  fresh.innerHTML = model.text
  part.classList.toggle("held", !patchChildren(part, fresh.content))
}
// The warning that the page is stale appears when its animation's delay runs out.
for (const animation of page.getAnimations({ subtree: true })) animation.currentTime = 0

function makePage() {
  const made = document.createElement("main")
  made.className = "page"
  for (const name of Object.keys(parts)) made.appendChild(document.createElement("div")).className = name
  document.head.appendChild(document.createElement("style")).textContent = stylesheet
  document.body.prepend(made)
  return made
}

// Returns the offsets between which a range covers a text node.
function span(range, text) {
  const start = range.startContainer === text ? range.startOffset : 0
  return [start, range.endContainer === text ? range.endOffset : text.length]
}

// Returns the text nodes that a selection covers or starts in, and all their ancestors.
function selectedNodes() {
  const found = new Set()
  for (const range of ranges.filter((each) => !each.collapsed)) {
    const texts = document.createTreeWalker(page, NodeFilter.SHOW_TEXT)
    while (texts.nextNode()) {
      const text = texts.currentNode
      if (!range.intersectsNode(text) || span(range, text)[1] === 0) continue
      for (let node = text; node !== page; node = node.parentNode) found.add(node)
    }
  }
  return found
}

// An old node is reused only for a new one that has the same key.
function keyOf(node) {
  return `${node.nodeName} ${node.dataset?.key ?? node.dataset?.label ?? ""}`
}

// Each of the patch functions returns whether the old node now equals the new one.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return true
  if (old.nodeType !== Node.ELEMENT_NODE) return patchText(old, fresh.data)
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name)
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value)
  }
  return patchChildren(old, fresh)
}

// Replaces only the characters that differ, unless the selection touches them.
function patchText(text, data) {
  const shorter = Math.min(text.length, data.length)
  let head = 0
  let tail = 0
  while (head < shorter && text.data[head] === data[head]) head++
  while (head + tail < shorter && text.data.at(-1 - tail) === data.at(-1 - tail)) tail++
  const touches = (range) => {
    const [start, end] = span(range, text)
    return range.intersectsNode(text) && head <= end && text.length - tail >= start
  }
  if (selected.has(text) && ranges.some(touches)) return false
  text.replaceData(head, text.length - head - tail, data.slice(head, data.length - tail))
  return true
}

// A node with selected text is never moved or removed, and nothing is put between two of them.
function patchChildren(parent, fresh) {
  const unused = [...parent.childNodes]
  let isCurrent = true
  const wanted = [...fresh.childNodes].map((node) => {
    const at = unused.findIndex((old) => keyOf(old) === keyOf(node))
    if (at < 0) return node
    const [old] = unused.splice(at, 1)
    isCurrent = patch(old, node) && isCurrent
    return old
  })
  for (const old of unused) {
    if (selected.has(old)) isCurrent = false
    else old.remove()
  }
  let next = parent.firstChild
  for (const node of wanted) {
    if (node === next || selected.has(node)) next = node.nextSibling
    else if (selected.has(next) && selected.has(next.previousSibling)) {
      if (node.parentNode !== parent) isCurrent = false
    } else parent.insertBefore(node, next)
  }
  return isCurrent
}
