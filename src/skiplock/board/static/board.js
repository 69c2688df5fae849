// The board works without this file. It adds live updates, keyboard shortcuts and conveniences.
"use strict";

const EVERY = 2000;
const PAGE_SIZE = 50;
const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Before the first paint, so that the page does not flash.
if (localStorage.skiplockTheme) root.dataset.theme = localStorage.skiplockTheme;

async function load(address) {
  const response = await fetch(address, {
    headers: { "Skiplock-Live": "1" },
    signal: AbortSignal.timeout(10000),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!one("#main", page)) {
    if (response.status >= 500) throw new Error(response.statusText);
    location.reload(); // Signed out.
  }
  return { main: one("#main", page), title: page.title, pending: response.status === 202 };
}

// Rows must not move while hovered, focused or selected, or the user could act on the wrong job.
function isInUse(element) {
  if (!element.matches("[data-steady]")) return false;
  const pointed = matchMedia("(hover: hover)").matches && one(":is(a, button, input):hover", element);
  return pointed || one(":focus-visible, :checked", element);
}

// Changes only what differs, which keeps focus, scrolling, typing and what has been unfolded.
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // A confirmation page keeps the count that the user has read.
  if (isInUse(old) || old.matches("textarea, select, [data-counted]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const atEnd = old.matches(".log") && old.scrollHeight - old.scrollTop - old.clientHeight < 24;
  const olds = [...old.childNodes];
  const freshes = [...fresh.childNodes];
  freshes.forEach((node, n) => (olds[n] ? patch(olds[n], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
  if (atEnd) old.scrollTop = old.scrollHeight;
}

async function refresh() {
  const main = one("#main");
  let pause = EVERY;
  const wanted = main.hasAttribute("data-live") && one("#live").ariaPressed === "true";
  if (wanted && !document.hidden && getSelection().isCollapsed && !one("form[data-sent]")) {
    try {
      const page = await load(location.href);
      if (page.pending) pause = 400;
      else if (page.main) {
        patch(main, page.main);
        document.title = page.title;
      }
      one("#offline").hidden = true;
      showPicked();
      await keepLooking();
    } catch {
      one("#offline").hidden = false;
    }
  }
  setTimeout(refresh, pause);
}

// Each request searches only some of the jobs, so a rare match takes several requests.
async function keepLooking() {
  let link;
  while ((link = one("[data-follow]")) && all(".jobs tbody tr").length < PAGE_SIZE) {
    one(".more span").textContent = "Looking through more jobs…";
    const { main, pending } = await load(link.href);
    if (pending) continue;
    one(".jobs tbody").append(...all(".jobs tbody tr", main));
    if (one(".more", main)) one(".more").replaceWith(one(".more", main));
    else one(".more").textContent = "No more jobs match.";
  }
}

function showPicked() {
  const bulk = one(".bulk");
  if (!bulk) return;
  const count = all("[name=job]:checked").length;
  const whole = one("[name=all]", bulk).checked;
  const text = whole ? "All" : count ? `${count} selected` : "None selected";
  if (one(".picked").textContent !== text) one(".picked").textContent = text;
  for (const button of all("button", bulk)) button.disabled = !count && !whole;
}

const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });

function showReading(event) {
  const chart = event.target.closest("[data-readings]");
  tip.hidden = !chart;
  if (!chart) return;
  const box = chart.getBoundingClientRect();
  const readings = JSON.parse(chart.dataset.readings);
  const share = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
  const [began, ...values] = readings[Math.round(share * (readings.length - 1))];
  const lines = all("[data-name]", chart).map((line, n) => `${values[n]} ${line.dataset.name}`);
  tip.textContent = [new Date(began * 1000).toLocaleString(), ...lines].join("\n");
  tip.style.left = `${Math.min(event.clientX + 12, root.clientWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

let lastKey;

function onKey(event) {
  if (event.key === "Escape") return document.activeElement.blur();
  const typing = event.target.matches("input:not([type=checkbox]), textarea, select");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key;
  const going = lastKey === "g";
  lastKey = going ? null : key;
  if (going) {
    all("[data-key]").find((link) => link.dataset.key === key)?.click();
  } else if (key === "/") {
    event.preventDefault();
    one(".find input").focus();
  } else if (key === "j" || key === "k") {
    const rows = all("main tbody tr");
    const next = rows[rows.indexOf(event.target.closest("tr")) + (key === "j" ? 1 : -1)];
    next?.querySelector("a")?.focus();
  } else if (key === "x") {
    event.target.closest("tr")?.querySelector("[name=job]")?.click();
  }
}

function onChange({ target }) {
  if (target.matches(".every")) for (const box of all("[name=job]")) box.checked = target.checked;
  showPicked();
}

let suggested = "";

// Offers the arguments that a task requires, unless something else has been typed.
function suggestArguments({ target }) {
  const data = target.matches("#enqueue [name=task]") && target.form.elements.data;
  if (!data || data.value !== suggested) return;
  const names = all("#tasks option").find((each) => each.value === target.value)?.dataset.arguments;
  const blank = names && Object.fromEntries(names.split(" ").map((name) => [name, null]));
  data.value = suggested = blank ? JSON.stringify(blank, null, 2) : "";
}

// A double click must not enqueue twice.
function onSubmit(event) {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.hasAttribute("data-sent")) event.preventDefault();
  form.setAttribute("data-sent", "");
}

function start() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) history.replaceState(null, "", location.pathname + location.search);
  if (token && one("#sign-in")) {
    one("[name=token]").value = token;
    one("#sign-in").submit();
  }
  if (!one("#main")) return;
  document.body.append(tip);
  one(".switches").hidden = false;
  one("#theme").onclick = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
    localStorage.skiplockTheme = root.dataset.theme = next;
  };
  one("#live").onclick = ({ target }) => {
    target.ariaPressed = target.ariaPressed !== "true";
    target.textContent = target.ariaPressed === "true" ? "Live" : "Paused";
  };
  addEventListener("keydown", onKey);
  addEventListener("change", onChange);
  addEventListener("input", suggestArguments);
  addEventListener("submit", onSubmit);
  addEventListener("pointermove", showReading);
  addEventListener("pageshow", () => all("[data-sent]").forEach((f) => delete f.dataset.sent));
  for (const log of all(".log")) log.scrollTop = log.scrollHeight;
  showPicked();
  keepLooking().catch(() => (one("#offline").hidden = false));
  setTimeout(refresh, one("[data-pending]") ? 300 : EVERY);
}

addEventListener("DOMContentLoaded", start);
addEventListener("hashchange", () => one("#sign-in") && start());
