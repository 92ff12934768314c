"""Natural prompts of four kinds, for measuring speculation. They were written by a language model for this purpose."""

_LETTER = (
    "Dear neighbours, on Saturday morning the water will be turned of between eight and eleven, because the old pipes "
    "under the courtyard has to be replaced. Please fill a few bottles the night before, and do not start you washing "
    "machines. The workers will need to get into the cellar, so we ask everyone to move there bicycles out of the "
    "corridor. If the work takes longer then planned, we will put a note on the front door. Thank you all."
)
_BRIDGE = (
    "The town council voted on Tuesday to close the old river bridge to lorries, after engineers found cracks in two "
    "of its five stone arches. The bridge was built in 1874 and carries about nine thousand vehicles a day. Repairs "
    "will begin in March, last fourteen months and cost 3.2 million euros, half of which will come from the regional "
    "government. Cars and buses may still cross, one direction at a time. Lorries must use the ring road, which adds "
    "eleven kilometres. Shop owners on the east bank fear that they will lose customers, and want free parking."
)
_BEES = (
    "A honey bee colony has one queen, a few hundred drones and up to sixty thousand workers. The queen lays as many "
    "as two thousand eggs a day in spring. Young workers clean the cells and feed the larvae; older workers build the "
    "comb, guard the entrance and finally fly out to collect nectar and pollen. A forager that has found a rich source "
    "performs a waggle dance, whose angle gives the direction relative to the sun and whose length gives the distance. "
    "In winter the bees form a tight cluster and shiver their flight muscles to keep the centre above twenty degrees."
)
_RETURNS = (
    "Items may be returned within thirty days of delivery if they are unused and in their original packaging. To "
    "start a return, sign in to your account, choose the order and print the prepaid label. Refunds go to the original "
    "method of payment within five working days after the parcel reaches our warehouse. Gift cards, perishable goods "
    "and personalised items cannot be returned. If an item arrives damaged, send us a photograph within forty-eight "
    "hours and we will ship a replacement at no cost. Shipping fees are refunded only when the fault was ours."
)
_STOCK = """def restock(items, limit):
    orders = []
    for item in items:
        if item["count"] < limit:
            missing = limit - item["count"]
            orders.append({"name": item["name"], "amount": missing, "cost": missing * item["price"]})
    orders.sort(key=lambda order: order["cost"], reverse=True)
    total = sum(order["cost"] for order in orders)
    print("Ordering", len(orders), "products for", total)
    return orders, total"""
_ACCOUNT = """class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("The amount must be positive")
        self.balance += amount

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("The balance is too low")
        self.balance -= amount"""
_MINUTES = (
    "The meeting starts at nine. The treasurer presents the budget for next year, and the members discuss the price of "
    "the new roof. The chair proposes a small rise in the yearly fee. Two members object, because the fee is already "
    "higher than at other clubs. After a short break the members vote, and the proposal passes by twelve votes to five."
)

TASKS = {
    "editing": [
        f"Correct the spelling and grammar of this letter, and give the whole letter.\n\n{_LETTER}",
        f"Rename the variable orders to purchases in this function, and show the whole function.\n\n{_STOCK}",
        f"Add type hints to this class, and show the whole class.\n\n{_ACCOUNT}",
        f"Rewrite these minutes in the past tense, changing nothing else.\n\n{_MINUTES}",
        f"Change thirty days to sixty days in this policy, and give the whole policy.\n\n{_RETURNS}",
    ],
    "given text": [
        f"Summarise this article.\n\n{_BRIDGE}",
        f"{_BEES}\n\nAccording to the text, what do the workers do as they grow older, and how do they share a find?",
        f"{_RETURNS}\n\nUsing this policy, explain how I return an item and when I get my money.",
        f"{_BRIDGE}\n\nWhat does the article say about the repairs, and about who may cross the bridge?",
        f"List the main facts in this text.\n\n{_BEES}",
    ],
    "writing code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a Python class for a stack with push, pop, peek and is_empty methods.",
        "Write a JavaScript function that counts how often each word occurs in a string.",
        "Write a C function that finds a number in a sorted array by binary search.",
        "Write SQL that creates tables for customers and orders, and lists each customer's total spending.",
    ],
    "open": [
        "Why do leaves change colour in autumn?",
        "Tell me a short story about a lighthouse keeper who finds a message in a bottle.",
        "What should I think about before adopting a dog?",
        "Describe a busy market in a southern city at dawn.",
        "How did the printing press change Europe?",
    ],
}
