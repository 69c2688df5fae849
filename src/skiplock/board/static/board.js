// The board works without this file. It adds live updates, keyboard shortcuts and conveniences.
"use strict";

const EVERY = 2000;
const PAGE_SIZE = 50;
const CONTROL = ":is(a, button, input, select, textarea, summary)";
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
  // The login page of Django's admin has a #main too.
  if (!one(".sheet > #main", page)) {
    if (response.status < 500) location.reload(); // Signed out.
    throw new Error(response.statusText);
  }
  return { page, pending: response.status === 202 };
}

// Changes only what differs, which keeps focus, scrolling, typing and what has been unfolded.
function patch(old, fresh) {
  // A form's `id` property may be its field of that name.
  const id = (node) => node.getAttribute?.("id");
  if (old.nodeName !== fresh.nodeName || id(old) !== id(fresh)) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("textarea, select, [data-held]")) return;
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

// On a touch screen, whatever was tapped last stays hovered.
const pointedAt = (within) => matchMedia("(hover: hover)").matches && one(`${CONTROL}:hover`, within);

// A CSRF token differs on every page, and says nothing about what its form does.
function subjectOf(form) {
  const values = all("[type=hidden]:not([data-csrf])", form).map((each) => each.value);
  return [form.getAttribute("action"), ...values].join("\n");
}

// Where a control is, and what it does.
function describe(control) {
  const { x, y, width, height } = control.getBoundingClientRect();
  const does = ["href", "name", "value"].map((name) => control.getAttribute(name));
  return JSON.stringify([x, y, width, height, does, control.form && subjectOf(control.form)]);
}

// Patches an unseen copy of the page, to learn whether the patch would move or change a control.
function wouldDisturb(control, main, fresh) {
  const copy = main.cloneNode(true);
  const twin = all(CONTROL, copy)[all(CONTROL, main).indexOf(control)];
  const rehearsal = Object.assign(document.createElement("div"), { className: "rehearsal" });
  rehearsal.append(copy);
  main.after(rehearsal);
  const before = describe(twin);
  patch(copy, fresh.cloneNode(true));
  // A page that gets too short for its scroll position slides down.
  const roomBelow = root.scrollHeight - root.clientHeight - scrollY;
  const slides = scrollY > 0 && main.offsetHeight - copy.offsetHeight > roomBelow + 1;
  const disturbed = slides || describe(twin) !== before;
  rehearsal.remove();
  return disturbed;
}

// Returns why some of the page was not updated. The user must never act on the wrong thing.
function update(main, fresh) {
  let held = "";
  for (const list of all("[data-steady]", main)) {
    const why = whyListIsHeld(list);
    list.toggleAttribute("data-held", Boolean(why));
    held ||= why;
  }
  const control = pointedAt(main) || one("button:focus-visible", main);
  if (control && wouldDisturb(control, main, fresh)) {
    return "This page is held still while you are on a link or a button.";
  }
  patch(main, fresh);
  return held;
}

function whyListIsHeld(list) {
  if (one(":checked", list)) return "This list is held still while jobs are selected.";
  const isInUse = pointedAt(list) || one(":focus-visible", list);
  return isInUse ? "This list is held still while you are on a link or a button." : "";
}

function whyNotRefreshing() {
  if (one("#live").ariaPressed !== "true") return "This page is held still while updates are paused.";
  return getSelection().isCollapsed ? "" : "This page is held still while text is selected.";
}

function showHeld(why) {
  const text = one("#main[data-live]") ? why : "";
  if (one("#held").textContent !== text) one("#held").textContent = text;
}

async function refresh() {
  const main = one("#main");
  const mayRefresh = () => !(whyNotRefreshing() || document.hidden || one("form[data-sent]"));
  let pause = EVERY;
  if (one("[data-live]") && mayRefresh()) {
    try {
      const { page, pending } = await load(location.href);
      one("#offline").hidden = true;
      if (pending) pause = 400;
      else if (mayRefresh()) {
        patch(one("#news"), one("#news", page));
        if (main.hasAttribute("data-live")) {
          showHeld(update(main, one("#main", page)));
          document.title = page.title;
          await settle();
        }
      }
    } catch {
      one("#offline").hidden = false;
    }
  }
  if (whyNotRefreshing()) showHeld(whyNotRefreshing());
  setTimeout(refresh, pause);
}

// Each request searches only some of the jobs, so a rare match takes several requests.
async function keepLooking() {
  let link;
  while ((link = one("[data-follow]")) && all(".jobs tbody tr").length < PAGE_SIZE) {
    link.hidden = true; // New rows will push it away.
    one(".more span").className = "";
    one(".more span").textContent = "Looking through more jobs…";
    const { page, pending } = await load(link.href).catch(() => ({}));
    if (pending) continue;
    const error = page ? one("#error", page)?.textContent : "The board does not answer.";
    if (error) return offerToGoOn(link, error);
    one(".jobs tbody").append(...all(".jobs tbody tr", page));
    if (one(".more", page)) one(".more").replaceWith(one(".more", page));
    else one(".more").textContent = "No more jobs match.";
  }
}

function offerToGoOn(link, error) {
  const text = `The search stopped, and more jobs may match. ${error}`;
  Object.assign(one(".more span"), { textContent: text, className: "alarm", role: "alert" });
  Object.assign(link, { textContent: "Try again", hidden: false });
  link.onclick = (event) => {
    event.preventDefault();
    keepLooking();
  };
}

let hasShownFailure = false;

// Only once, since the user may then scroll elsewhere.
function showFailedStep() {
  const step = one("#first-failed");
  if (!step || hasShownFailure) return;
  hasShownFailure = true;
  const graph = step.closest(".graph");
  const [box, frame] = [step, graph].map((each) => each.getBoundingClientRect());
  graph.scrollBy(
    box.x - frame.x - (frame.width - box.width) / 2,
    box.y - frame.y - (frame.height - box.height) / 2,
  );
}

// Runs whenever the page has new content, which may first come with a refresh.
function settle() {
  showPicked();
  if (!pointedAt(one("#main"))?.closest(".graph")) showFailedStep();
  return keepLooking();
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

// The second click of a double click may land on another page, or on what the first uncovered.
function onClick(event) {
  if (event.detail < 2 || !event.target.closest("main :is(a, button), form button")) return;
  event.preventDefault();
  event.stopPropagation();
}

// A form is sent only once, or it could enqueue twice.
function onSubmit(event) {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.hasAttribute("data-sent")) event.preventDefault();
  form.setAttribute("data-sent", "");
  sessionStorage.skiplockSent = JSON.stringify([subjectOf(form), form.getBoundingClientRect().y]);
}

// An action loads the page again. This puts its form back where the user left it.
function returnToSentForm() {
  const [subject, y] = JSON.parse(sessionStorage.skiplockSent ?? "[]");
  delete sessionStorage.skiplockSent;
  const form = one(".said") && all("main form").find((each) => subjectOf(each) === subject);
  if (form) scrollBy(0, form.getBoundingClientRect().y - y);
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
  one("#live").hidden = one("#theme").hidden = false;
  one("#theme").onclick = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
    localStorage.skiplockTheme = root.dataset.theme = next;
  };
  one("#live").onclick = ({ target }) => {
    target.ariaPressed = target.ariaPressed !== "true";
    target.textContent = target.ariaPressed === "true" ? "Live" : "Paused";
    showHeld(whyNotRefreshing());
  };
  addEventListener("keydown", onKey);
  addEventListener("change", onChange);
  addEventListener("input", suggestArguments);
  addEventListener("submit", onSubmit);
  addEventListener("pointermove", showReading);
  addEventListener("pageshow", () => all("[data-sent]").forEach((f) => delete f.dataset.sent));
  for (const log of all(".log")) log.scrollTop = log.scrollHeight;
  returnToSentForm();
  settle();
  setTimeout(refresh, one("[data-pending]") ? 300 : EVERY);
}

addEventListener("click", onClick, { capture: true });
addEventListener("DOMContentLoaded", start);
addEventListener("hashchange", () => one("#sign-in") && start());
